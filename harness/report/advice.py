"""The last lines of `harness ab -m`: what the patches do for that model on this card, and what to set."""

import shlex
from itertools import pairwise

from harness.execute.arms import LEGACY, PATCHED
from harness.measure.result import Result
from harness.report.analysis import Findings, findings

_MODEL = "--model="


def for_models(result: Result) -> list[str]:
    """Nothing, unless a run named its models."""
    named = list(dict.fromkeys(flag for run in result.runs for flag in run.flags or () if flag.startswith(_MODEL)))
    rows_of: dict[str, list[Findings]] = {}
    for found in findings(result) if named and result.conditions.gpu else ():
        if found.row.model:
            rows_of.setdefault(found.row.model.name, []).append(found)
    return [line for name, rows in rows_of.items() for line in _for_model(result, name, rows, named)]


def _for_model(result: Result, name: str, rows: list[Findings], named: list[str]) -> list[str]:
    def tests(*verdicts: str) -> str:
        chosen = [(row.row.model, row.speedup()) for row in rows if row.verdict() in verdicts]
        return ", ".join(f"{model.test} {speedup.ratio:.2f}x" for model, speedup in chosen if model and speedup)

    kinds = {"faster in": tests("faster"), "the same in": tests("same"), "slower in": tests("slower")}
    if not any(kinds.values()):
        return [f"No advice for {name}: none of its rows has a verdict."]
    lines = [f"With the patches, {name} is {'; '.join(f'{kind} {each}' for kind, each in kinds.items() if each)}."]
    losing = [row for row in rows if row.verdict() == "slower"]
    if toggles := sorted({toggle for row in rows for toggle in _losing_toggles(result, row)}):
        lines.append(f"To turn off what loses on this card, set {' '.join(f'{toggle}=1' for toggle in toggles)}.")
    elif losing:
        suspects = sorted({patch for row in losing for patch in row.patches_seen()} or result.flipped)
        command = shlex.join(["harness", "ab", "--legacy", *named, f"--only={suspects[0]}"])
        lines.append(f"To find the toggle to set, try each of {', '.join(suspects)} alone, as in: {command}")
    else:
        lines.append("No patch was seen to lose, so set no toggle.")
    return lines


def _losing_toggles(result: Result, row: Findings) -> set[str]:
    """Those that `--only` flipped if the row is slower, or those of the steps of `--shares` that are."""
    if result.conditions.only:
        return set(result.arms[LEGACY].toggles) if row.verdict() == "slower" else set()
    steps = [arm for arm in result.steps if arm in row.arms()]
    if not steps or row.verdict() not in ("faster", "same", "slower"):
        return set()
    toggles = set()
    for before, after in pairwise([LEGACY, *steps, PATCHED]):
        if (speedup := row.speedup(after, over=before)) and speedup.is_regression:
            toggles |= result.arms[before].toggles.keys() - result.arms[after].toggles.keys()
    return toggles
