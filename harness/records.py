"""Turns TOML and JSON files into dataclasses."""

import json
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import dacite

from harness.errors import UserError

T = TypeVar("T")

MAX_BYTES = 64 << 20
"""Of a result or a data file. The largest published one has 1 MB."""


def structure(kind: type[T], data: Any) -> T:
    """Raises ValueError for a key that is unknown, missing or of the wrong type, and for NaN or infinity."""
    if not isinstance(data, dict):
        raise ValueError("a table of keys and values is expected")
    try:
        return dacite.from_dict(kind, data, dacite.Config(strict=True, type_hooks={float: _finite}))
    except dacite.DaciteError as error:
        raise ValueError(str(error)) from None


def parse_json(path: Path) -> Any:
    return _parse(path, json.loads)


def parse_toml(path: Path) -> dict[str, Any]:
    return _parse(path, tomllib.loads)


def read_toml(kind: type[T], path: Path, manual: str) -> T:
    """The record in a data file, whose format the page `manual` describes."""
    try:
        return structure(kind, parse_toml(path))
    except (OSError, ValueError) as error:
        raise invalid(path, error, manual) from None


def invalid(path: Path, error: Exception, manual: str) -> UserError:
    return UserError(f"{path}: {error}. {manual} describes the format.")


def _parse(path: Path, loads: Callable[[str], T]) -> T:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(value: Any) -> Any:
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError(f"{value} is not a finite number")
    return value
