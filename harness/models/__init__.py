"""GGUF models: inspecting them, making random-weight ones, and folding real ones."""
