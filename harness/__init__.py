"""Applies, builds, checks and measures the ggml-kernels patches for llama.cpp."""
