"""The files with which a build's tools or libraries run from one folder, with no cache and no CUDA toolkit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import process
from harness.build.builds import Build

# A toolkit's folder may also hold the driver and the C library, which have to stay the machine's own.
_FROM_THE_TOOLKIT = ("libcudart.", "libcublas.", "libcublasLt.")


@dataclass(frozen=True)
class Payload:
    """`files` has each file's source under the name by which it is run or loaded. `info` is the build's.

    `links` are further names of some of the files.
    """

    files: dict[str, Path]
    info: dict[str, str]
    links: dict[str, str] = field(default_factory=dict)

    @property
    def tools(self) -> list[str]:
        """The names of the programs."""
        return sorted(name for name in self.files if re.fullmatch(r"(llama|ggml)[\w-]*", name))

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return sum(file.stat().st_size for file in self.files.values())


def needed(binary: Path) -> list[str]:
    """The names of the libraries that a binary loads."""
    return re.findall(r"NEEDED\s+(\S+)", process.output(["objdump", "-p", binary], f"read {binary}"))


def gather(build: Build, names: Sequence[str]) -> Payload:
    """The named binaries, and all that they load of the build and of the toolkit."""
    wanted = list(names)
    files = {name: build.bin / name for name in wanted}
    while wanted:
        for name in set(needed(files[wanted.pop()])) - files.keys():
            folders = build.library_dirs if name.startswith(_FROM_THE_TOOLKIT) else (build.bin,)
            if found := [folder / name for folder in folders if (folder / name).exists()]:
                files[name] = found[0]
                wanted.append(name)
    return Payload(files, build.info)
