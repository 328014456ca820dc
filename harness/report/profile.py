"""The tables of `harness profile`."""

import statistics
from collections.abc import Sequence

from harness import paths
from harness.build import builds, gpu
from harness.console import note, printable
from harness.errors import UserError
from harness.execute import arms
from harness.execute.trace import Launch
from harness.measure import profile
from harness.measure.model_source import ModelSource
from harness.measure.profile import decode_steps
from harness.measure.programs import Programs
from harness.report import text
from harness.report.tables import Table
from harness.source import series


def kernels(arm: str, steps: list[list[Launch]], *, instances: bool) -> Table:
    uses = profile.summarize(steps, instances=instances)
    launches, ns = sum(use.launches for use in uses), sum(use.ns for use in uses)
    span = statistics.median(map(profile.span, steps))
    return Table(
        f"{arm}: {launches:,.0f} launches and {ns / 1e3:,.1f} us of GPU time a token, "
        f"{span / 1e3:,.1f} us from first kernel to last, with dependent launch off",
        ["Launches a token", "Mean us", "us a token", "Share", "Kernel"],
        [
            [f"{u.launches:g}", f"{u.ns / u.launches / 1e3:.2f}", f"{u.ns / 1e3:.1f}", f"{u.ns / ns:.1%}", u.name]
            for u in uses
        ],
    )


def timeline(arm: str, steps: list[list[Launch]]) -> Table:
    """The step of median length. `Adds` is how much later than all before it a launch ends."""
    step = sorted(steps, key=profile.span)[len(steps) // 2]
    origin = reached = step[0].start
    rows = []
    for launch in step:
        times = (launch.start - origin, launch.duration, max(0, launch.end - reached))
        rows.append([*(f"{ns / 1e3:.2f}" for ns in times), profile.geometry(launch), launch.instance])
        reached = max(reached, launch.end)
    title = f"{arm}: one step with dependent launch on, {profile.span(step) / 1e3:,.1f} us from first kernel to last"
    return Table(title, ["Start us", "Duration", "Adds", "Grid of block", "Kernel"], rows)


def show(source: ModelSource, only: Sequence[str], *, instances: bool, with_timeline: bool, timeout: float) -> None:
    """Trace a model in both arms, and print each table as soon as it is known."""
    patches, card = series.load(), gpu.detect()
    for patch in only:
        arms.toggle_of(patches, patch)
    if card is None:
        raise UserError("a profile needs an NVIDIA GPU, and none is visible. `harness doctor` shows what is missing.")
    with paths.cache_lock():
        build, file = builds.ensure(), source.fetch()
        print(f"{printable(source.name)}{' (random weights)' if file.random_weights else ''} on {card.name}")
        for arm in (arms.legacy(build, patches, *only), arms.patched(build)):
            note(f"tracing the {arm.name} arm")
            steps = decode_steps(Programs(arm, timeout), file.path, dependent_launch=False)
            print(f"\n{text.plain_table(kernels(arm.name, steps, instances=instances))}")
        declined = Programs(arms.patched(build), timeout).declined(file.path)
        print("\nDeclined by the patches:", *map(printable, declined or ["nothing"]), sep="\n  ")
        if with_timeline:
            steps = decode_steps(Programs(arms.patched(build), timeout), file.path, dependent_launch=True)
            print(f"\n{text.plain_table(timeline(arms.PATCHED, steps))}")
