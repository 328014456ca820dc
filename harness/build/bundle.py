"""One archive that runs the checks and the measurements on a box with no network, git or compiler."""

import hashlib
import io
import json
import lzma
import shlex
import tarfile
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness import outputs, paths, process
from harness.build import ampere, builds, gpu, native, payload
from harness.build.builds import Build
from harness.console import note
from harness.errors import UserError
from harness.source import gguf_py, series

FOLDER = "ggml-kernels"
"""The one folder to which a bundle unpacks."""

_CUDA_BACKEND = "libggml-cuda.so"
_ON_THE_BOX = {"matplotlib", "numpy", "scipy"}
_FOR_BUILDING = {"cmake", "gguf", "gitpython", "ninja"}
_RUN_SCRIPT = """\
#!/bin/sh
# Runs the harness on the builds in this folder, as in: ./run.sh ab --legacy
set -eu
here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)
python=${PYTHON:-python3}
export PYTHONPATH="$here:$here/python${PYTHONPATH:+:$PYTHONPATH}" PYTHONSAFEPATH=1
export GGML_KERNELS_DRAFTS=@DRAFTS@
if ! "$python" -c 'import sys, importlib.util as u
sys.exit(sys.version_info < (3, 11) or not all(map(u.find_spec, ("numpy", "scipy", "matplotlib"))))'; then
    echo "error: this bundle needs Python 3.11 or later with numpy, scipy and matplotlib. Set PYTHON to one." >&2
    exit 2
fi
exec "$python" -m harness "$@"
"""


class Archive:
    """A tar file in memory, which stores equal files once."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._tar = tarfile.TarFile(fileobj=self._buffer, mode="w")
        self._first_with: dict[tuple[bytes, bool], str] = {}
        self._split = 0

    def _entry(self, name: str) -> tarfile.TarInfo:
        entry = tarfile.TarInfo(f"{FOLDER}/{name}")
        entry.mtime = int(time.time())
        return entry

    def add(self, name: str, content: bytes, *, executable: bool = False) -> None:
        """Add a file, or a hard link to an earlier one with the same content."""
        entry = self._entry(name)
        entry.mode = 0o755 if executable else 0o644
        first = self._first_with.setdefault((hashlib.sha256(content).digest(), executable), entry.name)
        if content and first != entry.name:
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            self._tar.addfile(entry)
        else:
            entry.size = len(content)
            self._tar.addfile(entry, io.BytesIO(content))

    def add_symlink(self, name: str, target: str) -> None:
        """Add a symbolic link."""
        entry = self._entry(name)
        entry.type, entry.linkname = tarfile.SYMTYPE, target
        self._tar.addfile(entry)

    def add_folder(self, name: str, folder: Path) -> None:
        """Add the files below a folder, less Python's byte code."""
        for file in sorted(folder.rglob("*")):
            if file.is_file() and file.suffix != ".pyc":
                self.add(f"{name}/{file.relative_to(folder)}", file.read_bytes())

    def split_here(self) -> None:
        """What came before is compressed apart from, and at the same time as, what follows."""
        self._split = self._buffer.tell()

    def compressed(self) -> bytes:
        """The .tar.xz file."""
        self._tar.close()
        tar = self._buffer.getbuffer()
        with ThreadPoolExecutor() as pool:
            return b"".join(pool.map(_xz, (tar[: self._split], tar[self._split :])))


def _xz(data: memoryview) -> bytes:
    # A quick preset, but a window that spans everything: the second CUDA backend is mostly a repeat of the first.
    return lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": max(len(data), 4096)}])


def _binaries(folder: Path) -> set[Path]:
    """The tools and backends that the harness runs, where the build has them, and the libraries that they load."""
    helpers = [native.DECODE_LOGITS, native.TRACE_LIBRARY, native.DECODE_TEXT]
    names = [*builds.TOOLS, *builds.UPSTREAM_TESTS, "llama-server", *helpers, "libggml-cpu.so", _CUDA_BACKEND]
    found: set[Path] = set()
    while names:
        file = (folder / names.pop()).resolve()
        if file.exists() and file not in found:
            found.add(file)
            names += payload.needed(file)
    return found


def _stripped(file: Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
        copy = Path(scratch) / file.name
        process.output(["strip", "--strip-unneeded", "-o", copy, file], f"strip {file}")
        return copy.read_bytes()


def _distributions(name: str, seen: set[str]) -> Iterator[metadata.Distribution]:
    """What an installed package needs at run time, and a box may lack."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        needed = canonicalize_name(requirement.name)
        if needed not in seen and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            seen.add(needed)
            yield metadata.distribution(needed)
            yield from _distributions(needed, seen)


def _add_python(archive: Archive) -> None:
    archive.add_folder("harness", paths.PACKAGE)
    for name in paths.DATA_FOLDERS:
        if not paths.data(name).is_relative_to(paths.PACKAGE):
            archive.add_folder(name, paths.data(name))
    archive.add_folder(f"{gguf_py.FOLDER}/gguf", gguf_py.folder() / "gguf")
    archive.add("LICENSE-llama.cpp", (gguf_py.folder().parent / "LICENSE").read_bytes())
    for distribution in _distributions("ggml-kernels", _ON_THE_BOX | _FOR_BUILDING):
        for file in distribution.files or ():
            # Compiled modules would tie the bundle to one version of Python. PyYAML works without its own.
            if file.suffix == ".so" and distribution.name.lower() != "pyyaml":
                raise UserError(
                    f"a bundle cannot carry {distribution.name}, which is not pure Python. "
                    "Install the versions of the dependencies that pyproject.toml names."
                )
            if file.suffix not in (".pyc", ".so") and ".." not in file.parts:
                archive.add(f"python/{file}", file.read_binary())


def write(output: Path, carried: dict[str, Build]) -> None:
    """Pack the builds, named "patched" and "base", with the harness and all that it needs."""
    builds.add_text_decoder(carried["patched"])
    archive = Archive()
    binaries = {name: _binaries(build.bin) for name, build in carried.items()}
    entries = [
        (f"builds/{name}/{file.name}", file)
        for name, build in carried.items()
        for file in sorted(build.bin.iterdir())
        if file.resolve() in binaries[name]
    ]
    for name, file in sorted(entries, key=lambda entry: entry[1].name != _CUDA_BACKEND):
        if file.is_symlink():
            archive.add_symlink(name, file.resolve().name)
        else:
            stands_in = file.name == _CUDA_BACKEND and builds.KERNELS_ARCH in carried["patched"].info
            content = _stripped(ampere.backend(carried["patched"].folder()) if stands_in else file)
            archive.add(name, content, executable=True)
        if file.name == _CUDA_BACKEND:
            archive.split_here()
    _add_python(archive)
    archive.add(paths.BUNDLE_MANIFEST, json.dumps({name: build.info for name, build in carried.items()}).encode())
    script = _RUN_SCRIPT.replace("@DRAFTS@", shlex.quote(series.chosen_drafts()))
    archive.add("run.sh", script.encode(), executable=True)
    packed = archive.compressed()
    paths.require_space(output, len(packed))
    with paths.atomic_write(output) as partial:
        partial.write_bytes(packed)


def make(output: Path | None, *, arch: str | None, base: bool, cpu: bool, as_ampere: bool) -> Path:
    """Build what is lacking, and pack it."""
    if paths.bundle_root():
        raise UserError("a bundle cannot make another. Run this command in a checkout of ggml-kernels.")
    arch = builds.choose_arch(cpu=cpu, arch=arch)
    if arch is None and not cpu:
        raise UserError("this machine has no NVIDIA GPU. Name the box's with --arch, such as --arch 90 for an H100.")
    if as_ampere and (base or not arch or gpu.number(arch) <= int(ampere.ARCH)):
        raise UserError("--as-ampere is for a GPU after sm_80, and does not go with --base or --cpu.")
    output = output or Path("dist", f"ggml-kernels-{'cpu' if cpu else f'sm{arch}'}{'-as-ampere' * as_ampere}.tar.xz")
    outputs.require_replaceable(output, outputs.is_tar_of(f"{FOLDER}/builds/"), "a bundle")
    output.parent.mkdir(parents=True, exist_ok=True)
    with paths.cache_lock():
        build = builds.ensure(cpu=cpu, arch=arch)
        carried = {
            "patched": replace(build, info=build.info | {builds.KERNELS_ARCH: ampere.ARCH}) if as_ampere else build
        }
        if base:
            carried["base"] = builds.ensure(base=True, cpu=cpu, arch=arch)
        note("packing")
        write(output, carried)
    note(f"{output.stat().st_size / 2**20:.1f} MiB. On the box: unpack it with tar, then {FOLDER}/run.sh --help")
    return output
