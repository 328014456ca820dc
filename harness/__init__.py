"""Applies, builds, checks and measures the ggml-kernels patches for llama.cpp."""

__version__ = "0.1.0"
