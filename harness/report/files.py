"""Reads a result file of any kind: of `ab`, `check -o`, `eval` or `quality`."""

import json
from collections.abc import Sequence
from pathlib import Path

from harness.attention import quality_result
from harness.attention import result as evaluation
from harness.check import result as checks
from harness.check.result import CheckFile
from harness.errors import UserError
from harness.measure import result

ResultFile = result.Result | CheckFile | evaluation.Result | quality_result.Result

_COMMANDS = {
    result.Result: "harness ab",
    CheckFile: "harness check",
    evaluation.Result: "harness eval",
    quality_result.Result: "harness quality",
}


def command(file: ResultFile) -> str:
    """The command that writes such a file."""
    return _COMMANDS[type(file)]


def load(path: Path) -> ResultFile:
    """The file of an A/B has no `kind`, and its loader also explains a file that cannot be read."""
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        document = None
    kind = document.get("kind") if isinstance(document, dict) else None
    if kind is None:
        return result.load(path)
    if kind == evaluation.KIND:
        return evaluation.load(path)
    if kind == quality_result.KIND:
        return quality_result.load(path)
    if kind == checks.KIND:
        return checks.load(path)
    raise UserError(f"{path} is of the kind {kind!r}. Name a file of `harness ab`, `check -o`, `eval` or `quality`.")


def merged(paths: Sequence[Path]) -> ResultFile:
    """One file of any kind, or several of an A/B as one."""
    first, *others = map(load, paths)
    for other in others:
        if not (isinstance(first, result.Result) and isinstance(other, result.Result)):
            raise UserError("only the results of `harness ab` can be merged. Name the others one at a time.")
        first.absorb(other)
    return first
