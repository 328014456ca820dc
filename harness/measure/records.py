"""Turns parsed TOML and JSON into dataclasses."""

from typing import Any, TypeVar

import dacite

T = TypeVar("T")


def structure(kind: type[T], data: Any) -> T:
    """Raises ValueError for a key that is unknown, missing or of the wrong type."""
    if not isinstance(data, dict):
        raise ValueError("a table of keys and values is expected")
    try:
        return dacite.from_dict(kind, data, dacite.Config(strict=True))
    except dacite.DaciteError as error:
        raise ValueError(str(error)) from None
