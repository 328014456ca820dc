"""`harness check`, from its options to its table."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tabulate import tabulate

from harness import paths
from harness.build import builds, gpu
from harness.check import plan, result, runner, sanitizer
from harness.check.pool import label
from harness.check.result import FORMAT, KIND, CheckFile
from harness.console import lines, printable
from harness.errors import CheckFailed, UserError
from harness.execute import arms
from harness.execute.conditions import Conditions
from harness.models import inspect
from harness.source import series


@dataclass(frozen=True)
class Options:
    only: str | None
    level: Literal["quick", "full"]
    sanitize: bool
    models: list[Path]
    rows: list[str]
    output: Path | None


def run(options: Options) -> None:
    """Print the checks, and fail if one did."""
    patches, card, only = series.load(), gpu.detect(), options.only
    if only:
        arms.toggle_of(patches, only)
    if options.sanitize and card is None:
        raise UserError("--sanitize needs an NVIDIA GPU, and none is visible. `harness doctor` shows what is missing.")
    if options.sanitize:
        sanitizer.find()  # Before the long build, too.
    if options.output:
        result.require_replaceable(options.output, card.name if card else None, only)
        if options.rows:
            _require_no_other_rows(options.output, options.rows)
    real = list(dict.fromkeys(path.expanduser().absolute() for path in options.models))
    trained = [path.name for path in real if not inspect.validate(path).random_weights]
    with paths.cache_lock():
        build = builds.ensure(server=options.level == "full")
        start = time.monotonic()
        checks = runner.run(
            build,
            patches,
            only=only,
            level=options.level,
            sanitize=options.sanitize,
            real_models=real,
            rows=options.rows,
        )
    seconds = round(time.monotonic() - start, 1)

    rows = [
        (printable(c.name), c.arm, "passed" if c.passed else "FAILED", c.cases, c.seconds, lines(c.detail))
        for c in checks
    ]
    print(tabulate(rows, ["Check", "Arm", "Result", "Cases", "Seconds", "Detail"]))
    failed = [check for check in checks if not check.passed]
    print(f"\n{len(checks) - len(failed)} of {len(checks)} checks passed in {seconds} s.")
    weights = f"the models{' but ' + printable(', '.join(trained)) if trained else ''} have random weights"
    print(f"On {card.name}; {weights}." if card else "There is no GPU: no CUDA patch was exercised.")

    if options.output:
        conditions = Conditions.of(build, only)
        CheckFile(KIND, FORMAT, conditions, not trained, plan.load().allowance, seconds, checks).save(options.output)
    if failed:
        raise CheckFailed(f"failed: {'; '.join(label(check.name, check.arm) for check in failed)}")


def _require_no_other_rows(output: Path, rows: list[str]) -> None:
    earlier = result.load(output).checks if output.is_file() and output.stat().st_size else []
    if not all(any(row in label(check.name, check.arm) for row in rows) for check in earlier):
        raise UserError(f"{output} holds rows that --row leaves out, which would be lost. Name another file.")
