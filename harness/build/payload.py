"""The files with which a build's tools or libraries run from one folder, with no cache and no CUDA toolkit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import process
from harness.build import builds, cpu_variant
from harness.build.builds import Build
from harness.console import note
from harness.source import tree
from harness.source.checkout import Checkout

# A toolkit's folder may also hold the driver and the C library, which have to stay the machine's own.
_FROM_THE_TOOLKIT = ("libcudart.", "libcublas.", "libcublasLt.")


@dataclass(frozen=True)
class Payload:
    """`files` has each file's source under the name by which it is run or loaded. `info` is the build's."""

    files: dict[str, Path]
    info: dict[str, str]

    @property
    def size(self) -> int:
        """The bytes of all files."""
        return sum(file.stat().st_size for file in self.files.values())


def needed(binary: Path) -> list[str]:
    """The names of the libraries that a binary loads."""
    return re.findall(r"NEEDED\s+(\S+)", process.output(["objdump", "-p", binary], f"read {binary}"))


def gather(build: Build, names: Sequence[str]) -> Payload:
    """The named binaries, the backends, and all that they load of the build and of the toolkit."""
    wanted = [*names, "libggml-cpu.so", *(["libggml-cuda.so"] if build.cuda else [])]
    files = {name: build.bin / name for name in wanted}
    while wanted:
        for name in set(needed(files[wanted.pop()])) - files.keys():
            folders = build.library_dirs if name.startswith(_FROM_THE_TOOLKIT) else (build.bin,)
            if found := [folder / name for folder in folders if (folder / name).exists()]:
                files[name] = found[0]
                wanted.append(name)
    return Payload(files, build.info)


def prepare(targets: Sequence[str], names: Sequence[str], *, cpu: bool, arch: str | None) -> Payload:
    """Build the `targets` of the whole series, and gather the binaries `names`. The caller holds the cache's lock."""
    source = tree.location(base=False)
    build = builds.ensure(cpu=cpu, arch=arch, targets=targets)
    if not build.cuda and not cpu:
        note(builds.NO_GPU)
    extras = {file.name: file for file in cpu_variant.build(Checkout(source))}
    return Payload(gather(build, names).files | extras | {"LICENSE-llama.cpp": source / "LICENSE"}, build.info)
