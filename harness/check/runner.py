"""Chooses the checks for a build, and runs them."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from harness.build.builds import Build
from harness.check import (
    backend_ops,
    logits,
    plan,
    real_model,
    references,
    sanitizer,
    serving,
    setups,
    soak,
    upstream_tests,
)
from harness.check.pool import CheckResult, Pool
from harness.console import note
from harness.errors import UserError
from harness.execute import arms
from harness.models import conditions
from harness.source.series import Series

__all__ = ["CheckResult", "run"]


def run(
    build: Build,
    series: Series,
    *,
    only: str | None = None,
    level: Literal["quick", "full"] = "quick",
    sanitize: bool = False,
    real_models: Sequence[Path] = (),
    rows: Sequence[str] = (),
) -> list[CheckResult]:
    """Check the ops, and at the `full` level whole models too. `only` narrows it to a patch and its dependents.

    With `rows`, only the checks whose label holds one of them run.
    """
    contest = logits.Contest(arms.patched(build), arms.legacy(build, series, only), arms.legacy(build, series))
    patches = series.with_dependents(only) if only else series.patches
    # The toggles change nothing on the CPU.
    both = [contest.patched, contest.legacy] if build.cuda else [contest.patched]
    sanitizer_program = sanitizer.find() if sanitize else None
    models = plan.load()
    idle = conditions.idle_on(series, build.kernels_arch) if build.cuda else set()

    with tempfile.TemporaryDirectory() as scratch, Pool(rows) as pool:
        if level == "full":
            references.add_hard(pool, both)  # These take longest.
        backend_ops.add(pool, patches, both, idle)
        references.add(pool, both, patches)
        if level == "full" and build.cuda:
            upstream_tests.add(pool, models.threaded, contest.patched, contest.pin)
        if sanitizer_program:
            sanitizer.add(pool, sanitizer_program, series, [p for p in patches if p.name not in idle], contest.patched)
        if level == "full" and build.cuda:
            logits.add_traces(pool, models, series, contest, idle)
            setups.write_models(pool, models, contest.patched)
            logits.Comparison(pool, models, contest, Path(scratch)).add_checks()
            setups.add(pool, models, contest, Path(scratch))
            logits.add_endurance(pool, models.endurance, contest.patched)
        elif level == "full":
            logits.add_finite(pool, models, contest.patched)
        if level == "full":
            serving.add(pool, models.servers, models.requests, contest.patched)
        real_model.add(pool, real_models, contest, Path(scratch))
        if level == "full" and build.cuda:
            soak.add(pool, models.soak, models.requests, contest.patched)
        if unmatched := pool.unmatched():
            advice = "Give part of a name that `harness check` prints, with the flags that add that row."
            if not pool.results():
                raise UserError(f"no check here has {unmatched[0]!r} in its name. {advice}")
            note(f"no check here has {' or '.join(map(repr, unmatched))} in its name. {advice}")
        return pool.results()
