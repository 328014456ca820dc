"""Where the data and the cache are, and how to write to them safely."""

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock
import platformdirs

from harness.errors import UserError

PACKAGE = Path(__file__).resolve().parent
DATA_FOLDERS = ("patches", "ggml_kernels", "models", "bench", "eval")
BUNDLE_MANIFEST = "bundle.json"

_PARTIAL = ".partial-"
_IN_USE = "in-use-by-ggml-kernels"

_lock_guard = threading.Lock()


def home() -> Path:
    """The cache of sources, builds and models."""
    chosen = os.environ.get("GGML_KERNELS_HOME")
    return Path(chosen).expanduser().resolve() if chosen else platformdirs.user_cache_path("ggml-kernels")


def state() -> Path:
    """The place, outside the cache, of work that cannot be made again."""
    return platformdirs.user_state_path("ggml-kernels")


def data(name: str) -> Path:
    """One of DATA_FOLDERS: inside the package in a wheel, and beside it in a checkout or a bundle."""
    installed = PACKAGE / "data"
    return (installed if installed.is_dir() else PACKAGE.parent) / name


def bundle_root() -> Path | None:
    """The unpacked bundle that this code runs from, if it does."""
    return PACKAGE.parent if (PACKAGE.parent / BUNDLE_MANIFEST).is_file() else None


def free_space(path: Path) -> int:
    """The free bytes on the disk that holds `path`, or will."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def require_space(path: Path, nbytes: int) -> None:
    """Refuse to start writing `nbytes` at `path` when they would not fit."""
    if (free := free_space(path)) < nbytes:
        raise UserError(
            f"too little disk space for {path}: it needs {nbytes / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free. "
            "Free some, or choose another disk (GGML_KERNELS_HOME moves the cache)."
        )


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder on the disk of `folder`, for the time of the block. Those of runs that were killed go first."""
    folder.mkdir(parents=True, exist_ok=True)
    for mark in folder.glob(f"{_PARTIAL}*/{_IN_USE}"):
        with suppress(OSError), mark.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)
    # Once the lock is let go, another run may remove the folder at the same time.
    temporary = tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL, ignore_cleanup_errors=True)
    with temporary as top, Path(top, "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(Path(top, _IN_USE))
        (scratch := Path(top, "files")).mkdir()
        yield scratch


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. It becomes `path` on success, and is removed otherwise."""
    with scratch_in(path.parent) as scratch:
        partial = scratch / path.name
        yield partial
        partial.replace(path)


def write_if_changed(path: Path, content: bytes) -> None:
    """Write `path` unless it holds `content` already, so that build tools see no change."""
    if not path.is_file() or path.read_bytes() != content:
        with atomic_write(path) as partial:
            partial.write_bytes(content)


@cache
def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / "lock", timeout=0, thread_local=False)


@contextmanager
def cache_lock() -> Iterator[None]:
    """Keep other processes out of the cache. Re-entrant, from any thread of this one."""
    folder = home()
    folder.mkdir(parents=True, exist_ok=True)
    with _lock_guard:
        lock = _lock_of(folder)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"another run is using the cache {folder}. Wait for it to end, or set GGML_KERNELS_HOME to another one."
            ) from None
    try:
        yield
    finally:
        with _lock_guard:
            lock.release()
