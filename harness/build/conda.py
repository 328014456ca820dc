"""Programs that PyPI lacks, set up in the cache from conda-forge."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from harness import paths, process
from harness.console import note

CLIENT = "micromamba"

_COMPLETE = "set-up-by-ggml-kernels"


def location(name: str) -> Path:
    """Where a program's environment is, or will be."""
    return paths.home() / "programs" / name


def is_complete(prefix: Path) -> bool:
    """An environment cannot be moved into place, so a mark tells it from one that was interrupted."""
    return (prefix / _COMPLETE).exists()


def can_give(prefix: Path) -> bool:
    """Whether an environment is there, or the client that makes it."""
    return is_complete(prefix) or shutil.which(CLIENT) is not None


def ensure(prefix: Path, packages: Sequence[str]) -> Path:
    """Make the environment unless it is there, and return its folder of programs."""
    if not is_complete(prefix):
        note(f"setting up {packages[0]} in {prefix}")
        with paths.cache_lock(), paths.scratch_in(prefix.parent) as downloads:
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--yes", "--override-channels", "--channel", "conda-forge"]
            command: process.Command = [CLIENT, "create", *options, "--root-prefix", downloads, "--prefix", prefix]
            process.output([*command, *packages], f"set up {packages[0]}")
            (prefix / _COMPLETE).touch()
    return prefix / "bin"
