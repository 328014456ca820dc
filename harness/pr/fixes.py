"""patches/fixes/: bug fixes to upstream's own code, each with a test. They stay outside the series."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import UserError
from harness.records import structure
from harness.source.series import Selection, Series, read_text

TESTS = "tests"
"""The folder of upstream's tree in which a hunk is part of the test, and not of the fix."""


@dataclass(frozen=True)
class Fix:
    """`tests` select the cases that fail without it."""

    name: str
    tests: list[Selection]

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z0-9][a-z0-9_-]*", self.name):
            raise ValueError(f"the name {self.name!r} may hold only lower-case letters, digits, - and _")
        if not self.tests:
            raise ValueError(f"the fix {self.name!r} names no tests")

    def path(self, series: Series) -> Path:
        """The file with its message, and its diff against the bare pin."""
        return _folder(series) / f"{self.name}.patch"


@dataclass(frozen=True)
class _Document:
    patch: list[Fix] = field(default_factory=list)


def load(series: Series) -> dict[str, Fix]:
    """The fixes beside a series, by name."""
    path = _folder(series) / "fixes.toml"
    if not path.exists():
        return {}
    found: dict[str, Fix] = {}
    try:
        for fix in structure(_Document, tomllib.loads(read_text(path))).patch:
            if found.setdefault(fix.name, fix) is not fix:
                raise ValueError(f"the fix {fix.name!r} is listed twice")
    except ValueError as error:
        raise UserError(f"{path}: {error}. docs/upstream.md describes the format.") from None
    return found


def _folder(series: Series) -> Path:
    return series.root / "patches" / "fixes"
