"""The result files that count as evidence for a patch as it is now."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.check.result import CheckFile
from harness.errors import UserError
from harness.measure.result import Result
from harness.report import files
from harness.source import commits
from harness.source.checkout import Checkout
from harness.source.series import DRAFTS, Series


@dataclass
class Results:
    """`tree` is the commit of the whole series as it is now."""

    tree: str
    ab: Result | None = None
    check: CheckFile | None = None


def accept(paths: Sequence[Path], series: Series, name: str, patched: Checkout) -> Results:
    """Read the files, and refuse any that measured another version of the patch or of one that it depends on."""
    results = Results(patched.head)
    for path in paths:
        file = files.load(path)
        if not isinstance(file, Result | CheckFile):
            raise UserError(f"{path} is from `{files.command(file)}`. A pack takes the files of `ab` and `check -o`.")
        _require_version(path, file, series, name, patched)
        only = file.conditions.only
        if isinstance(file, CheckFile):
            if only not in (None, *(patch.name for patch in series.with_dependencies(name))):
                raise UserError(f"{path} checks {only}, not {name}. Run `{check_command(series, name)}`.")
            if results.check:
                raise UserError(f"{path} is a second file of `harness check`. Name one.")
            results.check = file
        elif only != name:
            remedy = f"Run `{ab_command(name)}`." if series.get(name).toggle else "With no toggle, it has no A/B."
            raise UserError(f"{path} measures {only or 'the whole series'}, not {name} alone. {remedy}")
        elif results.ab:
            results.ab.absorb(file)
        else:
            results.ab = file
    return results


def ab_command(name: str) -> str:
    return f"harness ab --legacy --base --only {name} -o ab.json"


def check_command(series: Series, name: str) -> str:
    return f"harness check --sanitize{f' --only {name}' if series.get(name).toggle else ''} -o check.json"


def _require_version(path: Path, file: Result | CheckFile, series: Series, name: str, patched: Checkout) -> None:
    """A series has the same hashes everywhere, and the patched tree keeps the commits of its earlier states."""
    build, again = file.conditions.build, f"Run `{files.command(file)}` again"
    if build.get("upstream") != series.pin.commit:
        raise UserError(f"{path} was measured on another commit of llama.cpp than the pin. {again}.")
    tree = build.get("tree", "")
    if not re.fullmatch("[0-9a-f]{40}", tree) or not patched.resolve(tree):
        raise UserError(
            f"{path} belongs to another version of the series, which was never applied here, so its {name} may be "
            f"another too. {again}, or set {DRAFTS} as it was then."
        )
    then, now = _changes(patched, series, tree), _changes(patched, series, patched.head)
    for patch in reversed(series.with_dependencies(name)):
        if then.get(patch.name) != now[patch.name]:
            which = name if patch.name == name else f"{patch.name}, on which {name} depends"
            raise UserError(f"{path} belongs to another version of {which}. {again}.")


def _changes(checkout: Checkout, series: Series, head: str) -> dict[str, str]:
    """Each patch's diff, less the line numbers, which other patches move."""
    found = {}
    for entry in checkout.git("log", "-z", "--format=%H%n%B", f"{series.pin.commit}..{head}").split("\0")[:-1]:
        commit, patch = entry.partition("\n")[0], entry.rpartition(commits.TRAILER)[2].strip()
        found[patch] = re.sub(r"^@@ .*", "@@", commits.diff(checkout, f"{commit}^", commit), flags=re.MULTILINE)
    return found
