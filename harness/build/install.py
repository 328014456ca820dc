"""Puts the patched tools in PREFIX/lib/ggml-kernels, with links in PREFIX/bin, and replaces nothing but its own."""

import json
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from harness import paths, process
from harness.build import builds, gpu
from harness.build.payload import Payload
from harness.build.release import Release
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.records import parse_json
from harness.source.download import sha256

FOLDER = Path("lib", "ggml-kernels")
MANIFEST = "installed.json"
MAIN_TOOLS = ("llama-server", "llama-cli", "llama-bench")
"""An install without their links would be of no use. Any other name in PREFIX/bin may stay someone else's."""

_FORMAT = 1


def _link_target(prefix: Path, tool: str) -> Path:
    """Relative to PREFIX/bin. Either folder may be a link itself."""
    return Path(os.path.relpath((prefix / FOLDER).resolve(), (prefix / "bin").resolve()), tool)


def _is_linked(prefix: Path, tool: str) -> bool:
    link = prefix / "bin" / tool
    return link.is_symlink() and link.readlink() == _link_target(prefix, tool)


def _fingerprint(path: Path) -> str:
    return f"-> {path.readlink()}" if path.is_symlink() else sha256(path) if path.is_file() else ""


def _write_manifest(folder: Path, manifest: dict[str, object]) -> None:
    paths.write_if_changed(folder / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())


def _own_files(folder: Path) -> dict[str, str]:
    """The fingerprints of the files that an earlier install wrote, and that nobody has changed since."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        manifest = parse_json(path)
        if manifest["format"] != _FORMAT:
            raise ValueError
        written = {*manifest["files"].items(), *manifest.get("replacing", {}).items()}
        listed = {file.relative_to(folder).as_posix() for file in folder.rglob("*")} & dict(written).keys()
        return dict({(name, _fingerprint(folder / name)) for name in listed} & written)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or of a later version. Delete {folder}, and install again.") from None


def _require_room(prefix: Path, names: Collection[str]) -> dict[str, str]:
    """Refuse a prefix that cannot be written or has someone else's file in the way. Return the files that are ours."""
    for folder in dict.fromkeys([prefix / "bin", *((prefix / FOLDER / name).parent for name in names)]):
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"{nearest} is not a folder that you may write to. Choose another --prefix, such as ~/.local."
            )
    own = _own_files(prefix / FOLDER)
    places = [prefix / FOLDER / name for name in names if name not in own]
    places += [prefix / "bin" / tool for tool in MAIN_TOOLS if not _is_linked(prefix, tool)]
    if taken := [str(path) for path in places if os.path.lexists(path)]:
        raise UserError(
            "nothing was installed, because these are not as `harness install` wrote them:\n  "
            + "\n  ".join(taken)
            + "\nMove them away, or choose another --prefix."
        )
    return own


def _copy(carried: Payload, folder: Path) -> None:
    for name, source in carried.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / name)
    for name, target in carried.links.items():
        (folder / name).symlink_to(target)


def _link(prefix: Path, tool: str) -> Path:
    """Where the tool can be run from."""
    link = prefix / "bin" / tool
    if not os.path.lexists(link):
        link.symlink_to(_link_target(prefix, tool))
    elif not _is_linked(prefix, tool):
        note(f"warning: {link} is not ours, and stays. To replace it, move it away and install again.")
        return prefix / FOLDER / tool
    return link


def write(prefix: Path, carried: Payload) -> list[Path]:
    """Install the payload, and return the tools. Files are renamed into place, so a running server is unharmed."""
    names = [*carried.files, *carried.links]
    own, folder = _require_room(prefix, names), prefix / FOLDER
    paths.require_space(folder, carried.size)
    for each in (folder, prefix / "bin"):
        each.mkdir(parents=True, exist_ok=True)
    with paths.scratch_in(folder) as scratch:
        _copy(carried, scratch)
        files = {name: _fingerprint(scratch / name) for name in names}
        manifest = {"format": _FORMAT, "build": carried.info, "files": files}
        with process.uninterrupted():
            # Should the run be killed among the renames, the next one knows both versions of a file.
            _write_manifest(folder, manifest | {"replacing": own})
            for name in own.keys() - files.keys():
                if _is_linked(prefix, name):
                    (prefix / "bin" / name).unlink()
                (folder / name).unlink()
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).replace(folder / name)
            _write_manifest(folder, manifest)
            return [_link(prefix, tool) for tool in carried.tools]


def require_gpus_in_use(prefix: Path, arch: str) -> None:
    """Fail if the tools do not see a GPU that they were built for. They would run on the CPU without a word."""
    if cards := [card for card in gpu.visible() if gpu.runs(built_for=arch, on=card.arch)]:
        listing = process.run([prefix / "bin" / "llama-bench", "--list-devices"])
        if f"CUDA{len(cards) - 1}" not in listing.stdout:
            raise CheckFailed(
                f"the tools are installed, but do not see the {' and the '.join(card.name for card in cards)}: "
                f"{process.describe_failure(listing)}\n`harness doctor` checks the driver."
            )


def install(prefix: Path, *, cpu: bool, archs: Sequence[str]) -> list[Path]:
    """Build and install the tools, and return their paths."""
    _require_room(prefix, MAIN_TOOLS)  # Before the long build, too.
    arch = builds.choose_archs(cpu=cpu, archs=archs)
    with paths.cache_lock():
        carried, gaps = Release(arch).tools(whole=False)
        tools = write(prefix, carried)
    for gap in gaps:
        note(f"warning: there is {gap}. Then install again, which keeps the compiled kernels.")
    if arch:
        require_gpus_in_use(prefix, arch)
    return tools
