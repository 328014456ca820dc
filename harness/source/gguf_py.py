"""The pin's own `gguf` package. The released one knows neither Q2_0 nor the Hadamard keys."""

import importlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from harness import paths
from harness.source import tree

FOLDER = "gguf-py"


def folder() -> Path:
    """The folder that holds the package, in the bundle or in the stock tree."""
    return (paths.bundle_root() or tree.stock_tree()) / FOLDER


@cache
def load() -> ModuleType:
    """Import it. Nothing else may import `gguf` at run time."""
    sys.path.insert(0, str(folder()))
    return importlib.import_module("gguf")
