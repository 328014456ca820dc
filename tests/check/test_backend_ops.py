from dataclasses import replace
from subprocess import CompletedProcess

import pytest

from harness import process
from harness.build.builds import Build
from harness.check import backend_ops, sanitizer
from harness.check.pool import Pool
from harness.execute import arms
from harness.models import conditions
from harness.source import series
from harness.source.series import Patch, Selection

PASSED, FAILED, UNSUPPORTED = "'test', '1', '1', ''", "'test', '1', '0', 'test failed'", "'test', '0', '0', 'no'"


@pytest.fixture(scope="module")
def real_output(cpu_build: Build) -> str:
    """What the real program prints for a few cases that pass."""
    arm = arms.patched(cpu_build)
    output = process.run(backend_ops.command(arm, Selection("ARANGE")), env=arm.env()).stdout
    assert PASSED in output
    return output


def ended(stdout: str, status: int = 0) -> CompletedProcess[str]:
    return CompletedProcess(["test-backend-ops"], status, stdout, "")


def test_each_name_has_to_run_a_case(cpu_build: Build) -> None:
    patch = Patch("p", ops=("ARANGE", "ARANGEE"), tests=(Selection("SQR", "type=f32"), Selection("SQR", "type=none")))
    with Pool() as pool:
        backend_ops.add(pool, [patch, replace(patch, name="again")], [arms.patched(cpu_build)], set())
        results = pool.results()
    assert [(result.name, result.passed, result.cases > 0) for result in results] == [
        ("ops ARANGE", True, True),
        ("ops ARANGEE", False, False),
        ("ops SQR type=f32", True, True),
        ("ops SQR type=none", False, False),
    ]


def test_a_failure_is_quoted_even_when_the_status_is_zero(real_output: str) -> None:
    output = real_output.replace(PASSED, FAILED, 1).replace("INSERT", "[ARANGE] ERR = 0.5 > 0.1 INSERT", 1)
    (problem,) = backend_ops.judge(ended(output)).problems
    assert problem.startswith("ARANGE(type=f32") and problem.endswith("ERR = 0.5 > 0.1")


def test_all_unsupported_is_a_failure(real_output: str) -> None:
    outcome = backend_ops.judge(ended(real_output.replace(PASSED, UNSUPPORTED)))
    assert outcome.cases == 0
    assert "unsupported" in outcome.problems[0]


@pytest.mark.parametrize("status", [1, -6])
def test_a_bad_end_after_passing_rows_is_a_failure(real_output: str, status: int) -> None:
    assert "test-backend-ops" in backend_ops.judge(ended(real_output[:-20], status)).problems[0]


@pytest.mark.parametrize(
    ("report", "status", "passes"),
    [
        ("ERROR SUMMARY: 0 errors", 0, True),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, True),
        ("RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", 0, False),
        ("ERROR SUMMARY: 10 errors", 99, False),
        ("Error: Target application terminated before first instrumented API call", 255, False),
        ("", 0, False),
    ],
)
def test_the_sanitizer_has_to_report_nothing(real_output: str, report: str, status: int, passes: bool) -> None:
    outcome = sanitizer.judge(ended(f"========= COMPUTE-SANITIZER\n{real_output}========= {report}\n", status))
    assert (not outcome.problems) == passes
    assert passes or report in outcome.problems[0]


@pytest.mark.parametrize(
    ("script", "patched_passes", "legacy_says"),
    [
        ("kill -ABRT $$", False, "known fault of the pin"),
        (f'"$REAL" "$@" | sed "s/{PASSED}/{FAILED}/"', False, "known fault of the pin: ARANGE("),
        ('exec "$REAL" "$@"', True, "the pin's known fault did not show"),
        ('exec "$REAL" "$@" -p nothing', False, "no case ran"),
    ],
)
def test_a_known_fault_is_excused_in_the_legacy_arm_alone(faulty_build, script, patched_passes, legacy_says) -> None:
    build = faulty_build("test-backend-ops", script)
    with Pool() as pool:
        both = [arms.patched(build), arms.Arm(arms.LEGACY, build)]
        backend_ops.add(pool, [Patch("p", faults=(Selection("ARANGE"),))], both, set())
        patched, legacy = pool.results()
    assert patched.passed == patched_passes
    assert legacy.detail.startswith(legacy_says)
    assert legacy.passed == (legacy_says != "no case ran")


def test_a_patch_for_another_card_need_not_mend_a_fault(faulty_build) -> None:
    idle = conditions.idle_on(series.load(), "86")
    assert "fattn-prompt" in idle - conditions.idle_on(series.load(), "90")
    patches = [Patch("fattn-prompt", faults=(Selection("ARANGE"),)), Patch("matvec", faults=(Selection("SQR"),))]
    with Pool() as pool:
        backend_ops.add(pool, patches, [arms.patched(faulty_build("test-backend-ops", "kill -ABRT $$"))], idle)
        assert [result.passed for result in pool.results()] == [True, False]
