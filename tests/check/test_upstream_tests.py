import re
import string

import pytest

from harness.build import builds
from harness.check import upstream_tests
from harness.execute import arms


@pytest.fixture(scope="module", autouse=True)
def programs(cpu_build):
    builds.ensure(cpu=True, targets=builds.UPSTREAM_TESTS)


def test_every_architecture_is_in_one_shard() -> None:
    for letter in string.ascii_lowercase + string.digits:
        assert sum(bool(re.match(letters, letter)) for letters in upstream_tests.ARCH_SHARDS.values()) == 1


def test_a_failure_is_excused_only_if_the_pin_has_it(faulty_build, cpu_build, tmp_path) -> None:
    script = f"""
    [[ -e "{tmp_path}/real" ]] || "$REAL" "$@" > "{tmp_path}/real"
    if [[ $ABORT ]]; then grep -v Summary "{tmp_path}/real"; kill -ABRT $$; fi
    if [[ $WRONG ]]; then sed s/OK/FAIL/ "{tmp_path}/real"; exit 1; fi
    cat "{tmp_path}/real"
    """
    build = faulty_build("test-llama-archs", script)
    right, wrong, aborting = (arms.Arm(arms.PATCHED, build, {name: "1"}) for name in ("RIGHT", "WRONG", "ABORT"))
    passing = upstream_tests.archs(right, right, "^qwen2$")
    assert (passing.cases, passing.problems) == (1, [])
    (problem,) = upstream_tests.archs(wrong, right, "^qwen2$").problems
    assert re.match("qwen2 .* Dense: FAIL .* the pin has OK", problem)
    excused = upstream_tests.archs(wrong, wrong, "^qwen2$")
    assert excused.problems == [] and excused.summary.startswith("known faults of the pin: qwen2")
    assert upstream_tests.archs(aborting, aborting, "^qwen2$").problems[0].startswith("at qwen2")


def test_every_context_of_the_threads_finishes(cpu_build) -> None:
    outcome = upstream_tests.thread_safety(arms.patched(cpu_build), "tiny-llama3")
    assert (outcome.cases, outcome.problems) == (8, [])
