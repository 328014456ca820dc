"""Merges each patch's hooks onto another upstream commit, with its dependencies alone, in a scratch checkout."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from harness.errors import UserError
from harness.source import commits
from harness.source.checkout import Checkout, GitError
from harness.source.patchfile import PatchFile
from harness.source.series import Patch, Series, read_text

FIXES = "fixes/"
"""Starts the name of a patch that is outside the series, and applies to the pin by itself."""


class Status(StrEnum):
    """What became of a patch."""

    CLEAN = "clean"
    MERGED = "merged three-way"
    RESOLVED = "resolved"
    UPSTREAM = "already upstream"
    CONFLICT = "conflict"


@dataclass(frozen=True)
class Outcome:
    """One patch on the new pin."""

    patch: Patch
    status: Status
    detail: tuple[str, ...] = ()
    """The files that were merged or are in conflict."""
    hooks: str = ""
    """After a conflict they are a guess, on which the later patches are tried."""
    taken: tuple[str, ...] = ()
    """Its files of ggml_kernels/ that upstream now has, byte for byte."""
    remedy: str = ""
    """For a conflict that leaves no markers in the checkout."""
    pick: str = ""
    """The commit that was merged."""
    onto: str = ""
    """The new pin with the patch's dependencies."""

    @property
    def failed(self) -> bool:
        """Whether the patch has no form on the new pin yet."""
        return self.status == Status.CONFLICT


def _unmerged(work: Checkout) -> tuple[str, ...]:
    """The files whose conflicts are not marked as resolved."""
    return tuple(work.git("diff", "-z", "--name-only", "--diff-filter=U").split("\0")[:-1])


def merge(work: Checkout, pick: str, onto: str, *options: str) -> tuple[str, ...]:
    """Check `onto` out and stage the change of the commit `pick` on it. Return the files that are in conflict."""
    work.git("reset", "--quiet", "--hard", onto)
    try:
        work.git("-c", "merge.conflictStyle=diff3", "cherry-pick", "--no-commit", *options, pick)
    except GitError:
        if not _unmerged(work):
            raise
    return _unmerged(work)


def _guess(work: Checkout, pick: str, onto: str) -> None:
    """Stage a merge in which the patch wins each conflict, except in files that upstream deleted."""
    if deleted := merge(work, pick, onto, "--strategy-option=theirs"):
        work.git("--literal-pathspecs", "rm", "--quiet", "--force", "--", *deleted)


class Carrier:
    """Takes patches, in series order, to the commit `new`. `resolved` has a commit for each mended conflict."""

    def __init__(self, work: Checkout, series: Series, new: str, resolved: Mapping[str, str]) -> None:
        self._work, self._series, self._new, self._resolved = work, series, new, resolved
        self._upstream_files = commits.files_in(work, new)
        self._done: dict[str, Outcome] = {}
        self._all_so_far = new

    def carry(self, patch: Patch) -> Outcome:
        """Merge one patch."""
        self._done[patch.name] = self._outcome(patch)
        return self._done[patch.name]

    def _commit(self, parent: str, diffs: Iterable[str], message: str) -> str:
        with commits.staging(self._work, parent) as stage:
            for diff in diffs:
                stage.apply(diff)
            return stage.commit(parent, message)

    def _old_hooks(self, patch: Patch) -> str:
        return PatchFile.read(self._series.patch_path(patch)).hooks

    def _on_old_pin(self, patch: Patch, needs: Iterable[Patch]) -> str:
        try:
            parent = self._commit(self._series.pin.commit, map(self._old_hooks, needs), "the old pin")
            return self._commit(parent, [self._old_hooks(patch)], f"patch {patch.name}")
        except GitError as error:
            raise UserError(
                f"patch {patch.name!r} does not apply to the present pin with its dependencies alone:\n{error}\n"
                f"Mend {self._series.patch_path(patch)} first."
            ) from None

    def _add_to_series(self, hooks: str) -> bool:
        """Whether the hooks apply after those of all earlier patches."""
        try:
            self._all_so_far = self._commit(self._all_so_far, [hooks], "the series")
        except GitError:
            return False
        return True

    def _outcome(self, patch: Patch) -> Outcome:
        needs = self._series.with_dependencies(patch.name)[:-1]
        pick = self._resolved.get(patch.name) or self._on_old_pin(patch, needs)
        onto = self._commit(self._new, (self._done[need.name].hooks for need in needs), "the new pin")
        if marked := merge(self._work, pick, onto):
            _guess(self._work, pick, onto)
        merged = self._work.git("write-tree").strip()
        hooks = commits.diff(self._work, onto, merged)
        hooked = tuple(sorted(commits.changed_files(self._work, onto, merged)))
        taken = tuple(file for file in patch.files if self._series.tree_path(file) in self._upstream_files)
        fits = patch.name.startswith(FIXES) or self._add_to_series(hooks)

        conflict = Outcome(patch, Status.CONFLICT, marked, hooks if fits else "", pick=pick, onto=onto)
        if marked:
            return conflict
        if clashes := tuple(f"ggml_kernels/{file}" for file in taken if not self._upstream_has(file)):
            remedy = "Upstream now has another file of that name. Rename ours, or take it out of the patch's `files`."
            return replace(conflict, detail=clashes, remedy=remedy)
        if not fits:
            remedy = "They are now too near an earlier patch's. Move them, or add that patch to its `depends`."
            return replace(conflict, detail=hooked, remedy=remedy)

        if not hooks and taken == patch.files and (taken or self._old_hooks(patch)):
            return Outcome(patch, Status.UPSTREAM, taken=taken)
        if patch.name in self._resolved:
            return Outcome(patch, Status.RESOLVED, hooked or ("no hook is left",), hooks, taken)
        bent = (*self._bent(pick, onto, merged), *(f"ggml_kernels/{file} is upstream's now" for file in taken))
        return Outcome(patch, Status.MERGED if bent else Status.CLEAN, bent, hooks, taken)

    def _upstream_has(self, file: str) -> bool:
        theirs = self._work.git("cat-file", "blob", f"{self._new}:{self._series.tree_path(file)}")
        return theirs == read_text(self._series.source_path(file))

    def _bent(self, pick: str, onto: str, merged: str) -> list[str]:
        """The files in which the old hooks, applied as they stand, would not give what the merge gave."""
        with commits.staging(self._work, onto) as stage:
            failed = set()
            for name in commits.changed_files(self._work, f"{pick}^", pick):
                try:
                    stage.apply(commits.diff(self._work, f"{pick}^", pick, [name]))
                except GitError:
                    failed.add(name)
            return sorted(failed | commits.changed_files(self._work, stage.tree(), merged))
