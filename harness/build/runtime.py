"""Finds CUDA's libraries for a bundle, on a machine that may have no toolkit."""

import ctypes
import os
import sys
from pathlib import Path

from harness.build import toolkit
from harness.errors import UserError

_LIBRARIES = ("libcudart", "libcublas", "libcublasLt", "libcupti")


def _loader_finds(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def _folder_of(name: str) -> Path | None:
    chosen = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    toolkits = [each.library_folder(name) for each in toolkit.every()]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    return next((folder for folder in (*chosen, *toolkits, *wheels) if folder and (folder / name).exists()), None)


def library_folders(cuda_version: str) -> tuple[Path, ...]:
    """The folders to add to the loader's path: from LD_LIBRARY_PATH, a toolkit, or NVIDIA's Python packages."""
    major = cuda_version.partition(".")[0]
    found = {name: _folder_of(name) for name in (f"{library}.so.{major}" for library in _LIBRARIES)}
    if missing := [name for name, folder in found.items() if not folder and not _loader_finds(name)]:
        raise UserError(
            f"cannot find {', '.join(missing)}. Set CUDA_HOME or LD_LIBRARY_PATH, "
            f"or run: pip install 'cuda-toolkit[cudart,cublas,cupti]=={major}.*'"
        )
    return tuple(dict.fromkeys(folder for folder in found.values() if folder))
