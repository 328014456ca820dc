"""Progress goes to stderr, so that stdout holds results alone."""

from rich.console import Console

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def note(text: str) -> None:
    """Print one line of progress, exactly as given."""
    stderr.print(text)
