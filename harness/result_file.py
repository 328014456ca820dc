"""What the result files of all commands share: JSON with a format version and, except for an A/B, a kind."""

import json
from pathlib import Path
from typing import Any, TypeVar

from harness import paths
from harness.errors import UserError
from harness.records import structure

T = TypeVar("T")


def write(path: Path, document: dict[str, Any]) -> None:
    try:
        paths.write_if_changed(path, (json.dumps(document, indent=1) + "\n").encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another place for it.") from None


def read(path: Path, record: type[T], kind: str | None, format: int, command: str) -> T:
    """The `record` in a file that `command` wrote."""
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        version = document.get("format") if isinstance(document, dict) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError("it has no format version")
        if document.get("kind") != kind:
            raise UserError(f"{path} is no result of `{command}`. Name a file that it wrote.")
        if version > format:
            raise UserError(f"{path} has format {version}, and this harness reads {format}. Update ggml-kernels.")
        return structure(record, document)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a file that `{command}` wrote.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged, or is no result file: {error}. Run `{command}` again.") from None
