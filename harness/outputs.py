"""Where a command writes. It replaces only what the same command wrote."""

import lzma
import os
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

from harness.errors import UserError

RESULTS = Path("results")


def dated(name: str, suffix: str = "") -> Path:
    """The default place of a run's output."""
    return RESULTS / f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}{suffix}"


def require_new(path: Path, remedy: str = "Name another file.") -> Path:
    if path.exists():
        raise UserError(f"{path} exists. {remedy}")
    return path


def require_replaceable(path: Path, is_own: Callable[[Path], bool], own: str) -> None:
    """Refuse whatever is at `path`, unless it is an empty file or one that `is_own`. `own` describes such a file."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if os.path.lexists(path) and not (path.is_file() and _is_expendable(path, is_own)):
        raise UserError(f"{path} exists and is not {own}, so it is left as it is. Move it away, or name another place.")


def holds(mark: str) -> Callable[[Path], bool]:
    """Knows a small file by a text in it."""
    return lambda path: mark.encode() in path.read_bytes()


def is_tar_of(prefix: str) -> Callable[[Path], bool]:
    """Knows a .tar.xz by its first file. One that tar made of a folder starts with that folder."""

    def starts_there(path: Path) -> bool:
        try:
            with tarfile.open(path, "r:xz") as archive:
                first = archive.next()
        except (tarfile.TarError, EOFError, lzma.LZMAError):
            return False
        return first is not None and not first.isdir() and first.name.startswith(prefix)

    return starts_there


def _is_expendable(path: Path, is_own: Callable[[Path], bool]) -> bool:
    try:
        return path.stat().st_size == 0 or is_own(path)
    except UserError:  # from a reader that cannot make sense of it
        return False
