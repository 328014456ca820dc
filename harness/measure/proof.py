"""Which kernels must and must not run in an arm."""

from collections import Counter
from collections.abc import Iterable

from harness.errors import UserError
from harness.execute.arms import Arm
from harness.execute.trace import Launch, ran
from harness.measure.suites import Expectation
from harness.source.series import Series


def validate(row: str, expectation: Expectation, series: Series) -> None:
    """Refuse a kernel that its patch does not declare, since its absence from an arm would go unchecked."""
    for patch in series.patches:
        if unknown := set(expectation.expects.get(patch.name, ())) - set(patch.kernels):
            raise UserError(
                f"row {row!r} expects {min(unknown)!r} of patch {patch.name!r}. "
                "Add it to that patch's `kernels` in series.toml, or correct the suite."
            )


def count_kernels(launches: Iterable[Launch]) -> dict[str, int]:
    return dict(Counter(launch.name for launch in launches if launch.is_kernel))


def violations(expectation: Expectation, arm: Arm, series: Series, launched: dict[str, int]) -> list[str]:
    """Every way in which the kernels that were `launched` contradict the arm's toggles."""
    if not launched:
        return [f"no kernel ran on the GPU in the {arm.name} arm"]
    off = arm.patches_off(series)
    on = {patch.name for patch in series.patches} - off
    expected = expectation.arch is None or arm.build.kernels_arch.rstrip("af") == str(expectation.arch)
    found = []
    for patch in series.patches:
        if patch.name in off:
            present = [kernel for kernel in patch.kernels if ran(kernel, launched)]
            found += [f"{kernel} ran in the {arm.name} arm, where {patch.name} is off" for kernel in present]
        elif expected and expectation.superseded.get(patch.name) not in on:
            absent = [kernel for kernel in expectation.expects.get(patch.name, ()) if not ran(kernel, launched)]
            found += [f"{kernel} did not run in the {arm.name} arm, where {patch.name} is on" for kernel in absent]
    return found
