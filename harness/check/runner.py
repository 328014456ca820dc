"""Chooses the checks for a build, and runs them."""

import tempfile
from pathlib import Path
from typing import Literal

from harness.build.builds import Build
from harness.check import backend_ops, logits, plan, references, sanitizer
from harness.check.pool import CheckResult, Pool
from harness.measure import arms
from harness.source.series import Series

__all__ = ["CheckResult", "run"]


def run(
    build: Build,
    series: Series,
    *,
    only: str | None = None,
    level: Literal["quick", "full"] = "quick",
    sanitize: bool = False,
) -> list[CheckResult]:
    """Check the ops, and at the `full` level whole models too. `only` narrows it to a patch and its dependents."""
    contest = logits.Contest(arms.patched(build), arms.legacy(build, series, only), arms.legacy(build, series))
    patches = series.with_dependents(only) if only else series.patches
    # The toggles change nothing on the CPU.
    both = [contest.patched, contest.legacy] if build.cuda else [contest.patched]
    sanitizer_program = sanitizer.find() if sanitize else None
    models = plan.load()

    with tempfile.TemporaryDirectory() as scratch, Pool() as pool:
        backend_ops.add(pool, patches, both)
        references.add(pool, both, patches)
        if sanitizer_program:
            sanitizer.add(pool, sanitizer_program, series, patches, contest.patched)
        if level == "full" and build.cuda:
            logits.add_traces(pool, models, series, contest)
            logits.Comparison(pool, models, contest, Path(scratch)).add_checks()
            logits.add_endurance(pool, models.endurance, contest.patched)
        elif level == "full":
            logits.add_finite(pool, models, contest.patched)
        return pool.results()
