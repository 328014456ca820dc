"""One archive of an install, which runs from any folder on a machine with no compiler, Python or CUDA toolkit."""

import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness import __version__, outputs, paths, process
from harness.build import builds, gpu, identity, install, native, payload
from harness.build.payload import Payload
from harness.build.release import Release
from harness.console import note
from harness.errors import UserError
from harness.source.download import sha256

FOLDER = f"{identity.PROJECT}-tools"
"""The one folder to which a package unpacks."""

_FIRST = f"{FOLDER}/{install.FOLDER}/{install.MANIFEST}"


def _is_package(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:gz") as archive:
            first = archive.next()
    except (tarfile.TarError, EOFError, zlib.error):
        return False
    return first is not None and first.name == _FIRST


def _checksum_of(archive: Path) -> Path:
    return archive.with_name(f"{archive.name}.sha256")


def _require_room(archive: Path) -> None:
    outputs.require_replaceable(archive, _is_package, "a package")
    outputs.require_replaceable(_checksum_of(archive), outputs.holds(f"  {archive.name}\n"), "its checksum")


def _openmp(carried: Payload) -> dict[str, Path]:
    """The compiler's OpenMP library, which a machine without a compiler may lack."""
    names = [name for name in payload.needed(carried.files["libggml-cpu.so"]) if "omp." in name]
    found = (process.output([native.compiler(), f"-print-file-name={name}"], f"find {name}") for name in names)
    return {name: Path(path.strip()) for name, path in zip(names, found, strict=True)}


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def write(archive: Path, carried: Payload) -> None:
    """Write the archive, and beside it the file that `sha256sum --check` reads."""
    _require_room(archive)
    paths.require_space(archive, 2 * carried.size)
    with paths.atomic_write(archive) as partial:
        top = partial.with_name(FOLDER)
        install.write(top, replace(carried, files=carried.files | _openmp(carried)))
        entries = {path.relative_to(top.parent).as_posix(): path for path in sorted(top.rglob("*"))}
        with tarfile.open(partial, "w:gz", compresslevel=6) as tar:
            for name, path in ({_FIRST: entries[_FIRST]} | entries).items():
                tar.add(path, name, recursive=False, filter=_anonymous)
        checksum = f"{sha256(partial)}  {archive.name}\n"
    paths.write_if_changed(_checksum_of(archive), checksum.encode())


def make(folder: Path, *, cpu: bool, archs: Sequence[str]) -> Path:
    """Build all of a release, pack it, and return the archive's path."""
    if not cpu and not archs and not gpu.visible():
        raise UserError("this machine has no NVIDIA GPU. Name the users' with --arch, such as --arch 86 --arch 89.")
    arch = builds.choose_archs(cpu=cpu, archs=archs)
    archive = folder / f"{FOLDER}-{__version__}-{f'sm{arch}' if arch else 'cpu'}.tar.gz"
    _require_room(archive)  # Before the long build, too.
    folder.mkdir(parents=True, exist_ok=True)
    with paths.cache_lock():
        carried, _ = Release(arch).tools(whole=True)
        note("packing")
        write(archive, carried)
    return archive
