"""Starts a patch from the files in starter/: a working kernel for SCALE, which its author turns into their own."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from string import Template

from harness import paths, process
from harness.errors import UserError
from harness.records import structure
from harness.source import commits, series, tree
from harness.source.checkout import Checkout
from harness.source.patchfile import PatchFile
from harness.source.series import Series

_STARTER = Path(__file__).with_name("starter")
_CONTEXT_LINES = 4


@dataclass(frozen=True)
class _Hook:
    file: str
    after: str
    text: str


@dataclass(frozen=True)
class _Hooks:
    message: str
    hook: list[_Hook]


def create(name: str) -> list[Path]:
    """Add the patch to the end of the series, apply it, and return the files to edit."""
    if not re.fullmatch("[a-z][a-z0-9_-]{0,39}", name):
        raise UserError(f"{name!r} cannot name a patch. Start with a letter, and use up to 40 of a-z, 0-9, - and _.")
    word = name.replace("-", "_")
    words = {
        "name": name,
        "symbol": f"{word}_rows",
        "SYMBOL": f"{word.upper()}_ROWS",
        "toggle": f"GGML_CUDA_{word.upper()}_LEGACY",
    }

    def filled(template: str) -> str:
        return Template((_STARTER / template).read_text(encoding="utf-8")).substitute(words)

    patches = series.load()
    root, entry = patches.root, filled("entry.toml")
    files = {
        patches.source_path(f"cuda/rows/{name}-rows.cu"): filled("kernel.cu"),
        patches.source_path(f"cuda/rows/{name}-rows.cuh"): filled("kernel.cuh"),
        patches.source_path(f"tests/{name}.inc"): filled("cases.inc"),
        root / "bench" / f"{name}.toml": filled("suite.toml"),
    }
    patch_path, listing = root / "patches" / f"{name}.patch", root / "patches" / "series.toml"
    taken = [f"the patch {patch.name!r}" for patch in patches.patches if patch.name.replace("-", "_") == word]
    if taken := taken + [str(path) for path in (*files, patch_path) if path.exists()]:
        raise UserError(f"{taken[0]} exists. Choose another name.")

    with paths.cache_lock():
        hooks = structure(_Hooks, tomllib.loads(filled("hooks.toml")))
        files[patch_path] = PatchFile(hooks.message, _diff(tree.apply(patches), patches, entry, hooks.hook)).text()
        with process.uninterrupted():
            for path, text in {**files, listing: series.read_text(listing) + entry}.items():
                paths.write_if_changed(path, text.encode())
        tree.apply(series.load())
    return [*files, listing]


def _diff(patched: Checkout, patches: Series, entry: str, hooks: list[_Hook]) -> str:
    """The hooks as a diff against the pin and the new patch's dependencies."""
    (needed,) = tomllib.loads(entry)["patch"][0]["depends"]
    start = commits.join(patched, patches, patches.with_dependencies(needed))[-1]
    with commits.staging(patched, start) as stage:
        for file in dict.fromkeys(hook.file for hook in hooks):
            text, whole = (patched.git("cat-file", "blob", f"{commit}:{file}") for commit in (start, "HEAD"))
            places = [(_free_place(hook, text, whole), hook.text) for hook in hooks if hook.file == file]
            for place, added in sorted(places, reverse=True):
                text = text[:place] + added + text[place:]
            stage.add(file, text)
        return commits.diff(patched, start, stage.tree())


def _free_place(hook: _Hook, text: str, whole: str) -> int:
    """The last place for a hook whose neighbouring lines are the same with the `whole` series applied."""
    for match in reversed(list(re.finditer(hook.after, text, re.MULTILINE))):
        place = text.index("\n", match.end() - 1) + 1
        before, after = text[:place].splitlines(keepends=True), text[place:].splitlines(keepends=True)
        if "".join(before[-_CONTEXT_LINES:] + after[:_CONTEXT_LINES]) in whole:
            return place
    raise UserError(
        f"another patch has its hook where a new one starts, in {hook.file}. "
        "Move that to its own op first, or start from a copy of it."
    )
