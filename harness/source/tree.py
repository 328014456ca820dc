"""The stock and the patched checkout in the cache."""

from pathlib import Path

from harness import paths


def stock_tree() -> Path:
    """The pristine checkout of the pin."""
    return paths.home() / "trees" / "base" / "llama.cpp"
