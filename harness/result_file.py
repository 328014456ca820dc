"""What the result files of all commands share: JSON with a format version and, except for an A/B, a kind."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from harness import paths
from harness.errors import UserError
from harness.records import parse_json, structure

T = TypeVar("T")
Document = dict[str, Any]


def write(path: Path, document: Document) -> None:
    try:
        paths.write_if_changed(path, (json.dumps(document, indent=1) + "\n").encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place for it.") from None


def kind_of(path: Path) -> object:
    with _reading(path, "the command that wrote it"):
        return _document(path).get("kind")


def read(
    path: Path,
    record: type[T],
    kind: str | None,
    format: int,
    command: str,
    migrations: Sequence[Callable[[Any], None]] = (),
) -> T:
    """The `record` in a file that `command` wrote. The first of the `migrations` takes a record from format 1 to 2."""
    with _reading(path, f"`{command}`"):
        document = _document(path)
        version = document["format"]
        if document.get("kind") != kind:
            raise UserError(f"{path} is no result of `{command}`. Name a file that it wrote.")
        if version > format:
            raise UserError(f"{path} has format {version}, and this harness reads {format}. Update ggml-kernels.")
        found = structure(record, document | {"format": format})
        for migrate in migrations[version - 1 :]:
            migrate(found)
        return found


def require_measurements(values: Sequence[float]) -> None:
    """Times and rates outside this range would overflow a ratio, and no run gives one."""
    if not all(1e-3 <= value <= 1e18 for value in values):
        raise ValueError("a measurement is not a positive number in a plausible range")


def _document(path: Path) -> Document:
    document = parse_json(path)
    if not isinstance(document, dict) or not isinstance(version := document.get("format"), int) or version < 1:
        raise ValueError("it has no format version")
    return document


@contextmanager
def _reading(path: Path, writer: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a result file.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is no result file: {error}. Run {writer} again.") from None
