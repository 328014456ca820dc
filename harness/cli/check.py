"""`harness check`."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer
from tabulate import tabulate

from harness import paths
from harness.build import builds, gpu
from harness.check import plan, runner
from harness.check.pool import label
from harness.errors import CheckFailed, UserError
from harness.measure import arms
from harness.measure.result import Conditions
from harness.models import inspect
from harness.report.checks import FORMAT, KIND, CheckFile, load, require_replaceable
from harness.source import series


def check_command(
    only: Annotated[str | None, typer.Option(metavar="PATCH", help="Check this patch and its dependents.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the ops, but no whole model.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer on our kernels.")] = False,
    model: Annotated[
        list[Path] | None,
        typer.Option("--model", "-m", metavar="FILE", help="Also compare the arms' KL from the CPU on it. Repeatable."),
    ] = None,
    row: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Run only the rows whose name holds this. Repeatable.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the results as JSON.")] = None,
) -> None:
    """Check that the patched and the legacy paths compute the right values."""
    patches, card = series.load(), gpu.detect()
    if only:
        arms.toggle_of(patches, only)
    if sanitize and card is None:
        raise UserError("--sanitize needs an NVIDIA GPU, and none is visible. `harness doctor` shows what is missing.")
    if output:
        require_replaceable(output, card.name if card else None, only)
        if row:
            _require_no_other_rows(output, row)
    real = list(dict.fromkeys(path.expanduser().absolute() for path in model or ()))
    trained = [path.name for path in real if not inspect.validate(path).random_weights]
    with paths.cache_lock():
        build = builds.ensure()
        start = time.monotonic()
        level: Literal["quick", "full"] = "quick" if quick else "full"
        results = runner.run(
            build, patches, only=only, level=level, sanitize=sanitize, real_models=real, rows=row or ()
        )
    seconds = round(time.monotonic() - start, 1)

    rows = [(r.name, r.arm, "passed" if r.passed else "FAILED", r.cases, r.seconds, r.detail) for r in results]
    print(tabulate(rows, ["Check", "Arm", "Result", "Cases", "Seconds", "Detail"]))
    failed = [result for result in results if not result.passed]
    print(f"\n{len(results) - len(failed)} of {len(results)} checks passed in {seconds} s.")
    weights = f"the models{' but ' + ', '.join(trained) if trained else ''} have random weights"
    print(f"On {card.name}; {weights}." if card else "There is no GPU: no CUDA patch was exercised.")

    if output:
        name, driver = (card.name, card.driver) if card else (None, None)
        conditions = Conditions(name, driver, build.info, only, arms.inherited_variables())
        CheckFile(KIND, FORMAT, conditions, not trained, plan.load().allowance, seconds, results).save(output)
    if failed:
        raise CheckFailed(f"failed: {'; '.join(label(result.name, result.arm) for result in failed)}")


def _require_no_other_rows(output: Path, rows: list[str]) -> None:
    earlier = load(output).checks if output.is_file() and output.stat().st_size else []
    if not all(any(row in label(check.name, check.arm) for row in rows) for check in earlier):
        raise UserError(f"{output} holds rows that --row leaves out, which would be lost. Name another file.")


def register(app: typer.Typer) -> None:
    """Add the `check` command."""
    app.command("check")(check_command)
