"""Builds of the patched and the stock tree."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Build:
    """A folder of binaries, and what they were made from."""

    bin: Path
    cuda: bool
    info: dict[str, str]
    library_dirs: tuple[Path, ...] = ()

    def env(self) -> dict[str, str]:
        """The variables with which the binaries find their own libraries and CUDA's."""
        folders = [self.bin, *self.library_dirs, os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in folders if folder)}


def ensure(*, base: bool = False, cpu: bool = False, arch: str | None = None) -> Build:
    """Apply and build whatever is lacking."""
    raise NotImplementedError
