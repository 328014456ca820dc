"""Progress goes to stderr, so that stdout holds results alone."""

from collections.abc import Callable

from rich.console import Console

from harness.redact import redacted

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str, can_show: Callable[[str], bool] = str.isprintable) -> str:
    """One line, in which what cannot be shown is spelled out: a control code, or a byte of a name that is not UTF-8."""
    return "".join(each if can_show(each) else " " if each.isspace() else ascii(each)[1:-1] for each in text)


def lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def note(text: str) -> None:
    """Print progress, as given but for control codes and the credentials of URLs."""
    stderr.print(lines(redacted(text)))
