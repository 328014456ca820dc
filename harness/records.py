"""Turns parsed TOML and JSON into dataclasses."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import dacite

from harness.errors import UserError

T = TypeVar("T")


def structure(kind: type[T], data: Any) -> T:
    """Raises ValueError for a key that is unknown, missing or of the wrong type."""
    if not isinstance(data, dict):
        raise ValueError("a table of keys and values is expected")
    try:
        return dacite.from_dict(kind, data, dacite.Config(strict=True))
    except dacite.DaciteError as error:
        raise ValueError(str(error)) from None


def read_toml(kind: type[T], path: Path, manual: str) -> T:
    """The record in a data file, whose format the page `manual` describes."""
    try:
        return structure(kind, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise invalid(path, error, manual) from None


def invalid(path: Path, error: Exception, manual: str) -> UserError:
    return UserError(f"{path}: {error}. {manual} describes the format.")
