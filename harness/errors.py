"""Failures that end a command with one message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.redact import redacted


class HarnessError(Exception):
    """Its message names the cause and, where there is one, the remedy."""

    exit_status: int

    def __init__(self, message: str) -> None:
        # Result files hold some of these messages.
        super().__init__(redacted(message))


class CheckFailed(HarnessError):
    """A check failed, or a measurement showed a regression."""

    exit_status = 1


class UserError(HarnessError):
    """Bad usage, bad input, or something missing on this machine."""

    exit_status = 2


class Interrupted(Exception):
    """Ctrl-C stopped a run whose `result` file `--resume` can complete."""

    def __init__(self, result: Path) -> None:
        self.result = result


@contextmanager
def resumable(result: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if result.exists():
            raise Interrupted(result) from None
        raise
