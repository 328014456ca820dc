"""Failures that end a command with one message and no traceback."""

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
