"""`harness check`."""

import time
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from harness import paths
from harness.build import builds, gpu
from harness.check import plan, runner
from harness.errors import CheckFailed, UserError
from harness.measure import arms
from harness.measure.result import Conditions
from harness.report.checks import FORMAT, KIND, CheckFile
from harness.source import series


def check_command(
    only: Annotated[str | None, typer.Option(metavar="PATCH", help="Check this patch and its dependents.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the ops, but no whole model.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run compute-sanitizer on our kernels.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the results as JSON.")] = None,
) -> None:
    """Check that the patched and the legacy paths compute the right values."""
    patches, card = series.load(), gpu.detect()
    if only:
        arms.toggle_of(patches, only)
    if sanitize and card is None:
        raise UserError("--sanitize needs an NVIDIA GPU, and none is visible. `harness doctor` shows what is missing.")
    if output and output.is_dir():
        raise UserError(f"{output} is a folder. Name a file to write.")
    with paths.cache_lock():
        build = builds.ensure()
        start = time.monotonic()
        results = runner.run(build, patches, only=only, level="quick" if quick else "full", sanitize=sanitize)
    seconds = round(time.monotonic() - start, 1)

    rows = [(r.name, r.arm, "passed" if r.passed else "FAILED", r.cases, r.seconds, r.detail) for r in results]
    print(tabulate(rows, ["Check", "Arm", "Result", "Cases", "Seconds", "Detail"]))
    failed = [result for result in results if not result.passed]
    print(f"\n{len(results) - len(failed)} of {len(results)} checks passed in {seconds} s.")
    print(
        f"On {card.name}; the models have random weights." if card else "There is no GPU: no CUDA patch was exercised."
    )

    if output:
        name, driver = (card.name, card.driver) if card else (None, None)
        conditions = Conditions(name, driver, build.info, only, arms.inherited_variables())
        CheckFile(KIND, FORMAT, conditions, True, plan.load().allowance, seconds, results).save(output)
    if failed:
        raise CheckFailed(f"failed: {'; '.join(f'{result.name} ({result.arm})' for result in failed)}")


def register(app: typer.Typer) -> None:
    """Add the `check` command."""
    app.command("check")(check_command)
