"""Splits the patched tree's commits back into patches/ and ggml_kernels/."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import outputs, paths, process
from harness.errors import UserError
from harness.source import commits, copies, tree
from harness.source.checkout import APPLIED, Checkout, GitError
from harness.source.patchfile import PatchFile
from harness.source.series import Patch, Series, read_text

Files = dict[Path, str]
"""The text of files of the series, by their place in the repository."""


@dataclass(frozen=True)
class Drift:
    """How the repository and the patched tree differ."""

    to_write: Files
    to_remove: list[Path]
    unapplied: list[Path]
    """Changed in the repository alone, since the last apply."""


def _commits_by_patch(checkout: Checkout, head: str) -> dict[str, list[tuple[str, str]]]:
    """The hash and message of each patch's commit, followed by those of its fixups."""
    found: dict[str, list[tuple[str, str]]] = {}
    patch_of_subject: dict[str, str] = {}
    for entry in checkout.git("log", "-z", "--reverse", "--format=%H%n%s%n%B", f"{checkout.pin}..{head}").split("\0")[
        :-1
    ]:
        commit, subject, body = entry.split("\n", 2)
        message, trailer, name = body.strip().rpartition(f"\n{commits.TRAILER}")
        if not trailer:
            name = patch_of_subject.get(subject.removeprefix("fixup! "), "")
        if not name:
            raise UserError(
                f"commit {commit[:12]} ({subject}) belongs to no patch. Name one: "
                f"{checkout.command(f'commit --amend --no-edit --trailer {commits.TRAILER.strip()}NAME')}"
            )
        patch_of_subject[subject] = name
        found.setdefault(name, []).append((commit, message.strip()))
    return found


def _canonical(checkout: Checkout, series: Series, edits: Mapping[str, Sequence[PatchFile]]) -> Files:
    """Each patch's edits as one diff against the pin and its dependencies, so that no other patch shows in it."""
    files: Files = {}
    hooks: dict[str, str] = {}
    pin = checkout.pin
    with commits.staging(checkout, pin) as stage:
        for patch in (patch for patch in series.patches if patch.name in edits):
            stage.reset(pin)
            try:
                for dependency in series.with_dependencies(patch.name)[:-1]:
                    stage.apply(hooks.get(dependency.name, ""))
                before = stage.tree()
                for edit in edits[patch.name]:
                    stage.apply(edit.hooks)
            except GitError as error:
                others = " and ".join(map(repr, _neighbours(series, patch, edits))) or "other patches"
                raise UserError(
                    f"the hooks of patch {patch.name!r} do not apply with its dependencies alone:\n{error}\n"
                    f"Keep them four lines away from the hooks of {others}, or add that to its `depends`."
                ) from None
            hooks[patch.name] = commits.diff(checkout, before, stage.tree())
            files[series.patch_path(patch)] = PatchFile(edits[patch.name][0].message, hooks[patch.name]).text()
    return files


def _neighbours(series: Series, patch: Patch, edits: Mapping[str, Sequence[PatchFile]]) -> list[str]:
    """The patches that it does not depend on, and whose lines are in the context of its hooks."""

    def lines(name: str, sign: str) -> set[str]:
        return {line for edit in edits[name] for line in re.findall(rf"^{sign}(.*\w.*)", edit.hooks, re.MULTILINE)}

    own = {each.name for each in series.with_dependencies(patch.name)}
    return [name for name in edits if name not in own and lines(name, r"\+") & lines(patch.name, " ")]


def _net(checkout: Checkout, head: str, edits: list[PatchFile]) -> list[PatchFile]:
    """A patch's commits as one edit, in which a hook that was moved has only its last place.

    They stay apart if a later patch's hooks lie among them, since those are then in the way of undoing them.
    """
    if len(edits) == 1:
        return edits
    with commits.staging(checkout, head) as stage:
        try:
            for edit in reversed(edits):
                stage.apply(edit.hooks, reverse=True)
        except GitError:
            return edits
        return [PatchFile(edits[0].message, commits.diff(checkout, stage.tree(), head))]


def _source_path(series: Series, tree_path: str) -> Path:
    for folder, target in sorted(series.folders.items(), key=lambda item: -len(item[1])):
        if tree_path.startswith(f"{target}/"):
            return series.source_path(folder + tree_path.removeprefix(target))
    raise UserError(
        f"the new file {tree_path} has no place in ggml_kernels/. Add its folder to [folders] in series.toml."
    )


def _split(checkout: Checkout, series: Series, head: str) -> Files:
    """The files of the repository that would give the commits up to `head`."""
    upstream_files = commits.files_in(checkout, checkout.pin)
    edits: dict[str, list[PatchFile]] = {}
    for name, own in _commits_by_patch(checkout, head).items():
        for commit, message in own:
            hooked = commits.changed_files(checkout, f"{commit}^", commit) & upstream_files
            edit = PatchFile(message, commits.diff(checkout, f"{commit}^", commit, hooked))
            edits.setdefault(series.get(name).name, []).append(edit)
    added = commits.files_in(checkout, head) - upstream_files
    sources = {_source_path(series, path): checkout.git("cat-file", "blob", f"{head}:{path}") for path in added}
    try:
        return _canonical(checkout, series, edits) | sources
    except UserError:
        return _canonical(checkout, series, {name: _net(checkout, head, own) for name, own in edits.items()}) | sources


def _compare(checkout: Checkout, series: Series) -> Drift:
    """Compare both sides, file by file, with what was last applied."""
    applied, in_tree = _split(checkout, series, checkout.applied), _split(checkout, series, checkout.head)
    only = tree.selection()
    patches = series.patches if only is None else series.with_dependencies(only)
    listed = {series.patch_path(patch) for patch in series.patches}
    listed |= {series.source_path(file) for patch in series.patches for file in patch.files}
    wanted = {path for patch in patches for path in (series.patch_path(patch), *map(series.source_path, patch.files))}

    on_disk = {path: read_text(path) for path in {*applied, *in_tree, *wanted} if path.exists()}
    written = {
        p.name: [PatchFile.read(series.patch_path(p))] for p in series.patches if series.patch_path(p) in on_disk
    }
    in_repo = on_disk | _canonical(checkout, series, written)

    drift = Drift({}, [], [])
    for path in sorted({*applied, *in_tree, *wanted}):
        old, new, ours = applied.get(path), in_tree.get(path), in_repo.get(path)
        name = path.relative_to(series.root)
        if new == old and (ours != new or path not in listed):
            drift.unapplied.append(path)
        elif ours not in (old, new):
            raise UserError(
                f"{name} changed both here and in {checkout.path}, so nothing was exported. "
                f"Undo one side, or make them equal. The tree's side: {checkout.command(f'diff {APPLIED} HEAD')}"
            )
        elif new is None and path in listed:
            raise UserError(f"the patched tree no longer has {name}. Take it out of series.toml, then export again.")
        elif new is None:
            drift.to_remove.append(path)
        elif path not in listed:
            raise UserError(f"{name} is new. Add it to its patch's `files` in series.toml, then export again.")
        elif new != on_disk.get(path):
            drift.to_write[path] = new
    return drift


def export(series: Series, *, dry_run: bool = False) -> Drift:
    """Write the tree's commits back to the repository, unless `dry_run`, and return what differed."""
    with paths.cache_lock():
        path = tree.location(base=False)
        checkout = Checkout(path) if path.exists() else tree.apply(series)
        checkout.require_committed(tree.KEEP_EDITS)
        drift = _compare(checkout, series)
        if not dry_run:
            with process.uninterrupted():
                for file, text in drift.to_write.items():
                    paths.write_if_changed(file, text.encode(errors="surrogateescape"))
                for file in drift.to_remove:
                    file.unlink(missing_ok=True)
                checkout.git("update-ref", APPLIED, "HEAD")
                copies.drop_exported(checkout)
            tree.apply(series, only=tree.selection())
    return drift


def standalone(series: Series, folder: Path) -> list[Path]:
    """Write whole patches, new files included, that plain `git am` applies to the pin."""
    with paths.cache_lock():
        checkout = tree.apply(series, only=tree.selection())
        mails = {
            folder / f"{number:04}-{name}.patch": _mail(checkout, commit)
            for number, (name, [(commit, _)]) in enumerate(_commits_by_patch(checkout, "HEAD").items(), 1)
        }
        for path in mails:
            outputs.require_replaceable(path, lambda old: _is_unedited(checkout, old), "a patch as `export` wrote it")
        for path, mail in mails.items():
            paths.write_if_changed(path, mail)
    return list(mails)


def _mail(checkout: Checkout, commit: str) -> bytes:
    return checkout.git("format-patch", "--stdout", "--no-signature", f"{commit}^..{commit}").encode()


def _is_unedited(checkout: Checkout, path: Path) -> bool:
    """Whether the file is still the mail of the commit that it names. The tree keeps its earlier commits."""
    content = path.read_bytes()
    named = re.match(rb"From ([0-9a-f]{40}) ", content)
    return named is not None and content == _mail(checkout, named[1].decode())
