"""The model shapes of models/*.toml."""

import tomllib
from dataclasses import dataclass, fields
from typing import Any

from harness import paths
from harness.errors import UserError

FOLDED_SUFFIX = "-folded"
ARCHITECTURES = ("llama", "qwen3", "qwen35")
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q2_0", "Q1_0")


@dataclass(frozen=True)
class Shape:
    """One table of models/*.toml, folded or not. docs/models.md explains each key."""

    name: str
    folded: bool
    arch: str
    type: str
    vocab: int
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    block: int
    tied: bool = False
    attention_interval: int = 1
    linear_key_heads: int = 0
    linear_value_heads: int = 0
    gate_type: str = "F32"

    def __post_init__(self) -> None:
        for key, choices in (("arch", ARCHITECTURES), ("type", TYPES), ("gate_type", TYPES)):
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} must be one of {', '.join(choices)}")
        for field in fields(self):
            number, least = getattr(self, field.name), min(field.default, 1) if isinstance(field.default, int) else 1
            if field.type is int and not (isinstance(number, int) and number >= least):
                raise ValueError(f"{field.name} must be a whole number, at least {least}")

    @property
    def spec(self) -> str:
        """The name that `get` takes for this shape."""
        return self.name + FOLDED_SUFFIX * self.folded


def _tables() -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = {}
    for path in sorted(paths.data("models").glob("*.toml")):
        try:
            for name, table in tomllib.loads(path.read_text(encoding="utf-8-sig")).items():
                inherited = tables[table.pop("like")] if "like" in table else {}
                tables[name] = inherited | table
        except KeyError as error:
            raise UserError(f"{path}: `like` names {error}, which is not an earlier shape.") from None
        except (TypeError, ValueError) as error:
            raise UserError(f"{path}: {error}. docs/models.md describes the format.") from None
    return tables


def names() -> list[str]:
    """Every shape's name."""
    return list(_tables())


def get(spec: str) -> Shape:
    """The shape that a spec such as `9b` or `9b-folded` names."""
    name = spec.lower().removesuffix(FOLDED_SUFFIX)
    tables = _tables()
    if name not in tables:
        raise UserError(f"unknown model shape {spec!r}. The shapes are: {', '.join(tables)}.")
    try:
        return Shape(name, name != spec.lower(), **tables[name])
    except (TypeError, ValueError) as error:
        raise UserError(f"the shape {name!r} is not valid: {error}. docs/models.md describes the format.") from None
