"""The tables of `harness profile`."""

import statistics

from harness.measure import profile
from harness.measure.trace import Launch
from harness.report.tables import Table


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
