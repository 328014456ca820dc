"""Moves the series, its drafts and its fixes to another upstream commit: all of them, or none.

Each run merges every patch anew from the repository. All that is kept between runs is the conflicts' resolutions.

Each patch is merged with its dependencies alone, so one conflict hides no other. Patches that depend on one in conflict
are tried as if its side had won.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import dacite

from harness import paths, process
from harness.errors import UserError
from harness.source import carry, commits, new_pin, repin, series, tree
from harness.source.carry import Carrier, Outcome
from harness.source.checkout import Checkout
from harness.source.patchfile import PatchFile
from harness.source.series import Patch, Pin, Series

_FORMAT = 1
_MARKER = re.compile(r"^\+(<{7}|\|{7}|>{7}) ", re.MULTILINE)
_GO_ON = "`harness rebase --continue` goes on with it, and `harness rebase --abort` gives it up"


@dataclass(frozen=True)
class Report:
    """What became of each patch, and what to do next."""

    outcomes: list[Outcome]
    advice: str


@dataclass
class _State:
    root: str
    old: str
    pin: Pin
    resolved: dict[str, str] = field(default_factory=dict)
    """The commit with the resolution of each patch's conflict."""
    hooks: dict[str, str] = field(default_factory=dict)
    """The hooks of each patch that had a conflict, as they were then."""
    stopped: str = ""
    """The patch whose conflict is in the checkout, on top of the commit `onto`."""
    onto: str = ""
    changes: dict[str, str | None] = field(default_factory=dict)
    """Kept before the first of them is made, so that a run that dies among them can be finished."""
    format: int = _FORMAT

    def save(self) -> None:
        paths.write_if_changed(_state_path(), json.dumps(asdict(self)).encode())


def _link() -> Path:
    return paths.home() / "rebase"


def _folder() -> Path:
    """Outside the cache, since resolutions cannot be made again. Each cache has its own, and a link to it."""
    folder = paths.state() / "rebases" / hashlib.sha256(os.fsencode(paths.home())).hexdigest()[:12]
    if _link().is_dir() and not _link().is_symlink():  # a rebase that was begun in the cache
        return _link()
    return folder


def _state_path() -> Path:
    return _folder() / "state.json"


def _work() -> Checkout:
    return Checkout(_folder() / "llama.cpp")


def _saved_state() -> _State | None:
    """None if the file is damaged, or of another format."""
    if not _state_path().exists():
        raise UserError("no rebase is under way. Start one with `harness rebase --upstream PATH_OR_URL`.")
    with suppress(ValueError, TypeError, dacite.DaciteError):
        state = dacite.from_dict(_State, json.loads(_state_path().read_bytes()))
        return state if state.format == _FORMAT else None
    return None


def _forget() -> None:
    _state_path().unlink(missing_ok=True)
    if _folder().exists():
        shutil.rmtree(_folder())
    _link().unlink(missing_ok=True)


def _everything(root: Path | None) -> Series:
    """The series with all drafts and all fixes."""
    whole = series.load(root, drafts="all")
    fixes = sorted((whole.root / "patches" / carry.FIXES).glob("*.patch"))
    return replace(whole, patches=(*whole.patches, *(Patch(carry.FIXES + path.stem) for path in fixes)))


def _checkout_with_both(patches: Series, folder: Path, upstream: str, ref: str | None) -> tuple[Checkout, Pin]:
    """A scratch checkout that has the present pin and the new one."""
    if not tree.location(base=True).exists() and not new_pin.PACKAGE.fullmatch(upstream):
        with suppress(UserError):  # A clone that has the present pin too spares its download.
            tree.stock(patches.pin, upstream)
    paths.require_space(folder, tree.TREE_BYTES)
    work = tree.stock(patches.pin).copy_to(folder / "llama.cpp")
    pin = new_pin.fetch(work, upstream, ref)
    return work, patches.pin if pin.commit == patches.pin.commit and not pin.package else pin


def _carry_all(work: Checkout, patches: Series, pin: Pin, resolved: dict[str, str]) -> list[Outcome]:
    return list(map(Carrier(work, patches, pin.commit, resolved).carry, patches.patches))


def preview(upstream: str, ref: str | None = None, root: Path | None = None) -> Report:
    """What a rebase would do."""
    patches = _everything(root)
    with paths.cache_lock(), paths.scratch_in(paths.home()) as scratch:
        work, pin = _checkout_with_both(patches, scratch, upstream, ref)
        outcomes = _carry_all(work, patches, pin, {})
    verdict = "has conflicts" if any(outcome.failed for outcome in outcomes) else "would succeed"
    return Report(outcomes, f"a rebase to {pin.commit[:12]} {verdict}. Without --dry-run, the same command starts it.")


def start(upstream: str, ref: str | None = None, root: Path | None = None) -> Report:
    """Rebase as far as the first conflict, or to the end."""
    patches = _everything(root)
    if patches.root.is_relative_to(paths.PACKAGE):
        raise UserError("this harness is installed, and a rebase rewrites its patches. Run it in a checkout.")
    with paths.cache_lock():
        if _state_path().exists():
            raise UserError(f"a rebase is under way. {_GO_ON}.")
        tree.require_exported()
        try:
            _forget()
            _, pin = _checkout_with_both(patches, _folder(), upstream, ref)
            return _run(_State(str(patches.root), patches.pin.commit, pin), patches)
        finally:
            if not _state_path().exists():
                _forget()


def resume(root: Path | None = None) -> Report:
    """Take the resolution of the conflict in the checkout, and go on."""
    root = root or paths.data("patches").parent
    with paths.cache_lock():
        if not (state := _saved_state()):
            raise UserError(f"{_state_path()} is damaged, or of another version. Run `harness rebase --abort`.")
        if state.root != str(root):
            raise UserError(f"the rebase that is under way is of the project in {state.root}. Go on with it there.")
        if state.changes:
            return Report([], _finish(state))
        patches = _everything(root)
        _require_same_start(state, patches)
        if any(patch.name == state.stopped for patch in patches.patches):
            state.resolved[state.stopped] = _resolution(_work(), state)
        state.stopped = ""
        state.save()
        return _run(state, patches)


def abort() -> None:
    """Drop the rebase with its resolutions."""
    with paths.cache_lock():
        if (state := _saved_state()) and state.changes:
            raise UserError("the rebase succeeded, and its files are partly written. Run `harness rebase --continue`.")
        _forget()


def _require_same_start(state: _State, patches: Series) -> None:
    changed = ["the pin"] if patches.pin.commit != state.old else []
    for patch in (patch for patch in patches.patches if patch.name in state.hooks):
        if PatchFile.read(patches.patch_path(patch)).hooks != state.hooks[patch.name]:
            changed.append(str(patches.patch_path(patch)))
    if changed:
        raise UserError(f"{changed[0]} changed during the rebase. Undo that, or run `harness rebase --abort`.")


def _resolution(work: Checkout, state: _State) -> str:
    """Commit what the user staged, or committed."""
    unstaged = work.git("ls-files", "--modified", "--unmerged", "--others", "--exclude-standard").splitlines()
    if unstaged:
        names = dict.fromkeys(line.rpartition("\t")[2] for line in unstaged)
        raise UserError(
            f"not marked as resolved: {', '.join(names)}. Finish or delete them, then: {work.command('add --all')}"
        )
    staged = work.git("write-tree").strip()
    changed = commits.changed_files(work, state.onto, staged)
    if foreign := changed - commits.files_in(work, state.onto):
        raise UserError(
            f"{min(foreign)} is not upstream's, and new files go in ggml_kernels/. "
            f"Take it out: {work.command(f'rm --force {shlex.quote(min(foreign))}')}"
        )
    if marked := [name for name in sorted(changed) if _MARKER.search(commits.diff(work, state.onto, staged, [name]))]:
        raise UserError(f"{work.path / marked[0]} still has conflict markers. Edit it, and `git add` it again.")
    return work.git("commit-tree", "-p", state.onto, "-m", f"patch {state.stopped}", staged).strip()


def _run(state: _State, patches: Series) -> Report:
    work = _work()
    outcomes = _carry_all(work, patches, state.pin, state.resolved)
    if conflict := next((outcome for outcome in outcomes if outcome.failed), None):
        carry.merge(work, conflict.pick, conflict.onto)
        state.stopped, state.onto = conflict.patch.name, conflict.onto
        state.hooks[state.stopped] = PatchFile.read(patches.patch_path(conflict.patch)).hooks
        state.save()
        if not os.path.lexists(_link()):
            _link().symlink_to(_folder())
        return Report(outcomes, _next_commands(Checkout(_link() / work.path.name), conflict))
    tree.require_exported()
    tree.stock(state.pin, str(work.path))
    state.changes = repin.changes(patches, state.pin, outcomes)
    if not state.changes:
        _forget()
        return Report(outcomes, f"the pin is {state.pin.commit[:12]} already, so nothing changed.")
    return Report(outcomes, _finish(state))


def _next_commands(work: Checkout, conflict: Outcome) -> str:
    remedy = conflict.remedy or "Edit the places between its <<<<<<< and >>>>>>> marks."
    return (
        f"patch {conflict.patch.name!r} is in conflict in {', '.join(conflict.detail)}. "
        f"The pin and the patches are as they were.\n"
        f"Its hooks are in {work.path}. {remedy} Then:\n"
        f"  {work.command('add --all')}\n"
        "  harness rebase --continue\n"
        "To drop the patch, take its entry out (for a fix, its file) and continue. To give up: harness rebase --abort"
    )


def _finish(state: _State) -> str:
    root = Path(state.root)
    with process.uninterrupted():
        state.save()
        for name, text in state.changes.items():
            if text is None:
                (root / name).unlink(missing_ok=True)
            else:
                paths.write_if_changed(root / name, text.encode(errors="surrogateescape"))
        _forget()
    tree.apply(series.load(root))
    source = state.pin.url or state.pin.package
    advice = f"the pin is now {state.pin.commit[:12]}, which a fresh clone gets from {source}."
    if Path(source).is_absolute():
        advice += " For other machines, push it and set `url` in patches/series.toml."
    return f"{advice}\nNothing has been compiled yet. Next: `harness lint`, `harness check`, then commit."
