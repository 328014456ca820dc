import signal

import pytest

from harness import process
from harness.errors import UserError


def test_input_and_output_are_text_even_when_a_child_prints_garbage():
    completed = process.run(["sh", "-c", r"cat; printf '\377' >&2; exit 3"], input="café")
    assert (completed.returncode, completed.stdout, completed.stderr) == (3, "café", "\ufffd")


def test_a_hang_is_stopped_with_its_grandchildren(tmp_path, wait_until, is_running):
    with pytest.raises(process.TimedOut, match="after 1 s"):
        process.run(["sh", "-c", "(trap '' TERM; sleep 600) & echo $! > pid; wait"], cwd=tmp_path, timeout=1)
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_crash_is_described_with_its_last_words():
    crashed = process.run(["sh", "-c", "seq 100 >&2; kill -KILL $$"])
    description = process.describe_failure(crashed)
    assert description.startswith("sh was killed (Killed):\n  89\n")
    assert description.endswith("100")


def test_a_missing_program_is_a_users_error():
    with pytest.raises(UserError, match="cannot run no-such-program"):
        process.run(["no-such-program"])


def test_ctrl_c_waits_for_the_end_of_an_uninterrupted_step():
    steps = []
    with pytest.raises(KeyboardInterrupt), process.uninterrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")
    assert steps == ["finished"]
