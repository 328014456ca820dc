"""Progress goes to stderr, so that stdout holds results alone."""

from rich.console import Console

from harness.redact import redacted

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def note(text: str) -> None:
    """Print one line of progress, as given but for the credentials of URLs."""
    stderr.print(redacted(text))
