"""Reads a result file of any kind: of `ab`, `check -o`, `eval` or `quality`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from harness import result_file
from harness.attention import quality_result
from harness.attention import result as evaluation
from harness.check import result as checks
from harness.check.result import CheckFile
from harness.errors import UserError
from harness.measure import result
from harness.report import folding

ResultFile = result.Result | CheckFile | evaluation.Result | quality_result.Result | folding.Result

_COMMANDS = {
    result.Result: "harness ab",
    CheckFile: "harness check",
    evaluation.Result: "harness eval",
    quality_result.Result: "harness quality",
    folding.Result: "llama-perplexity",
}
_LOADERS: list[tuple[str | None, Callable[[Path], ResultFile]]] = [
    (None, result.load),
    (checks.KIND, checks.load),
    (evaluation.KIND, evaluation.load),
    (quality_result.KIND, quality_result.load),
    (folding.KIND, folding.load),
]


def command(file: ResultFile) -> str:
    """The command that writes such a file."""
    return _COMMANDS[type(file)]


def load(path: Path) -> ResultFile:
    kind = result_file.kind_of(path)
    for known, loader in _LOADERS:
        if kind == known:
            return loader(path)
    raise UserError(f"{path} is of the kind {kind!r}. Name a file of `harness ab`, `check -o`, `eval` or `quality`.")


def merged(paths: Sequence[Path]) -> ResultFile:
    """One file of any kind, or several of an A/B as one."""
    first, *others = map(load, paths)
    for other in others:
        if not (isinstance(first, result.Result) and isinstance(other, result.Result)):
            raise UserError("only the results of `harness ab` can be merged. Name the others one at a time.")
        first.absorb(other)
    return first
