"""Runs the built programs, and ggml itself, in one arm."""
