"""The repository's files as they have to be after a rebase."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tomlkit

from harness.errors import UserError
from harness.source.carry import FIXES, Outcome, Status
from harness.source.patchfile import PatchFile
from harness.source.series import Pin, Series, read_text


def _set_pin(document: tomlkit.TOMLDocument, pin: Pin) -> None:
    for key, value in asdict(pin).items():
        if value:
            document["upstream"][key] = value
        else:
            document["upstream"].pop(key, None)


def _drop_what_upstream_has(document: tomlkit.TOMLDocument, outcomes: dict[str, Outcome], prefix: str) -> None:
    def still_needed(names: Sequence[str]) -> list[str]:
        """A patch that is dropped hands its dependencies on."""
        return [
            needed
            for name in names
            for needed in (
                still_needed(outcomes[name].patch.depends) if outcomes[name].status == Status.UPSTREAM else [name]
            )
        ]

    entries = document.get("patch", [])
    for index, entry in reversed(list(enumerate(entries))):
        if not (outcome := outcomes.get(f"{prefix}{entry.get('name')}")):
            continue
        if outcome.status == Status.UPSTREAM:
            del entries[index]
            if not entries:  # An empty array of tables is written as nothing at all.
                del document["patch"]
                document["patch"] = []
            continue
        for file in outcome.taken:
            if file in entry["files"]:  # else a pattern names it
                entry["files"].remove(file)
        if (needed := still_needed(outcome.patch.depends)) != list(outcome.patch.depends):
            entry["depends"] = list(dict.fromkeys(needed))


def changes(series: Series, pin: Pin, outcomes: Sequence[Outcome]) -> dict[str, str | None]:
    """The new text of each file that changes, or None for one that goes, by its path below the series' root."""
    texts: dict[Path, str | None] = {}
    for outcome in outcomes:
        path = series.patch_path(outcome.patch)
        gone = outcome.status == Status.UPSTREAM
        texts[path] = None if gone else PatchFile(PatchFile.read(path).message, outcome.hooks).text()
        texts |= dict.fromkeys(map(series.source_path, outcome.taken))
    by_name, folder = {outcome.patch.name: outcome for outcome in outcomes}, series.root / "patches"
    fixes = list(folder.glob(f"{FIXES}fixes.toml"))
    for path in (*fixes, *series.drafts, folder / "series.toml"):
        try:
            document = tomlkit.parse(read_text(path))
        except ValueError as error:
            raise UserError(f"{path}: {error}. Mend it, and run the same command again.") from None
        if "upstream" in document:
            _set_pin(document, pin)
        _drop_what_upstream_has(document, by_name, FIXES if path in fixes else "")
        texts[path] = document.as_string()
    return {str(path.relative_to(series.root)): text for path, text in texts.items() if text != read_text(path)}
