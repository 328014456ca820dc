"""Puts the patched tools in PREFIX/lib/ggml-kernels, with links in PREFIX/bin, and replaces nothing but its own."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness import paths, process
from harness.build import gpu, payload
from harness.build.payload import Payload
from harness.errors import CheckFailed, UserError
from harness.records import parse_json
from harness.source.download import sha256

TOOLS = ("llama-server", "llama-cli", "llama-bench")
FOLDER = Path("lib", "ggml-kernels")
MANIFEST = "installed.json"

_FORMAT = 1


def _links(prefix: Path) -> dict[Path, Path]:
    """Each link's relative target. Either folder may be a link itself."""
    folder = os.path.relpath((prefix / FOLDER).resolve(), (prefix / "bin").resolve())
    return {prefix / "bin" / tool: Path(folder, tool) for tool in TOOLS}


def _write_manifest(folder: Path, manifest: dict[str, object]) -> None:
    paths.write_if_changed(folder / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())


def _own_files(folder: Path) -> dict[str, str]:
    """The hashes of the files that an earlier install wrote, and that nobody has changed since."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        manifest = parse_json(path)
        if manifest["format"] != _FORMAT:
            raise ValueError
        written = {*manifest["files"].items(), *manifest.get("replacing", {}).items()}
        listed = (file for file in folder.iterdir() if file.name in dict(written) and file.is_file())
        return dict({(file.name, sha256(file)) for file in listed} & written)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged, or of a later version. Delete {folder}, and install again.") from None


def _require_room(prefix: Path, names: Iterable[str]) -> dict[str, str]:
    """Refuse a prefix that cannot be written or has someone else's file in the way. Return the files that are ours."""
    for folder in (prefix / "bin", prefix / FOLDER):
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"{nearest} is not a folder that you may write to. Choose another --prefix, such as ~/.local."
            )
    own = _own_files(prefix / FOLDER)
    places = [prefix / FOLDER / name for name in names if name not in own]
    places += [link for link, target in _links(prefix).items() if not link.is_symlink() or link.readlink() != target]
    if taken := [str(path) for path in places if os.path.lexists(path)]:
        raise UserError(
            "nothing was installed, because these are not as `harness install` wrote them:\n  "
            + "\n  ".join(taken)
            + "\nMove them away, or choose another --prefix."
        )
    return own


def write(prefix: Path, carried: Payload) -> list[Path]:
    """Install the payload, and return the links. Files are renamed into place, so a running server is unharmed."""
    own, folder, links = _require_room(prefix, carried.files), prefix / FOLDER, _links(prefix)
    paths.require_space(folder, carried.size)
    for each in (folder, prefix / "bin"):
        each.mkdir(parents=True, exist_ok=True)
    with paths.scratch_in(folder) as scratch:
        copies = [Path(shutil.copy(source, scratch / name)) for name, source in carried.files.items()]
        manifest = {"format": _FORMAT, "build": carried.info, "files": {copy.name: sha256(copy) for copy in copies}}
        with process.uninterrupted():
            # Should the run be killed among the renames, the next one knows both versions of a file.
            _write_manifest(folder, manifest | {"replacing": own})
            for name in own.keys() - carried.files.keys():
                (folder / name).unlink()
            for copy in copies:
                copy.replace(folder / copy.name)
            _write_manifest(folder, manifest)
            for link, target in links.items():
                if not link.is_symlink():
                    link.symlink_to(target)
    return list(links)


def require_gpu_in_use(prefix: Path, arch: str) -> None:
    """Fail if the tools do not see a GPU that they were built for. They would run on the CPU without a word."""
    card = gpu.detect()
    if card and gpu.runs(built_for=arch, on=card.arch):
        listing = process.run([prefix / "bin" / "llama-bench", "--list-devices"])
        if "CUDA0" not in listing.stdout:
            raise CheckFailed(
                f"the tools are installed, but do not see the {card.name}: {process.describe_failure(listing)}\n"
                "`harness doctor` checks the driver."
            )


def install(prefix: Path, *, cpu: bool, arch: str | None) -> list[Path]:
    """Build and install the tools, and return the links."""
    _require_room(prefix, TOOLS)  # Before the long build, too.
    with paths.cache_lock():
        carried = payload.prepare(TOOLS, TOOLS, cpu=cpu, arch=arch)
        links = write(prefix, carried)
    require_gpu_in_use(prefix, carried.info["arch"])
    return links
