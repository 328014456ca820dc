"""Workers are modules of the harness that load ggml in a process of their own, since toggles are read only once."""

import os
import sys

from harness import paths


def command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def python_path() -> dict[str, str]:
    """Lets a worker import what this process can, in a bundle too."""
    return {"PYTHONPATH": os.pathsep.join([str(paths.PACKAGE.parent), *filter(None, sys.path)])}
