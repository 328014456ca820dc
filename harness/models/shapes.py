"""The model shapes of models/*.toml.

- like: an earlier shape whose keys this one inherits.
- type: that of the matrices, or a mix of mixes.py.
- block: the transform's width when folded. It divides every input width, and a shape without it cannot be folded.
- tied: whether the output shares the embedding.
- attention_interval (qwen35): one layer in so many is attention, and the rest are linear attention.
- linear_key_heads, linear_value_heads (qwen35): heads of 128. A folded model permutes more value heads than key heads.
- gate_type (qwen35): that of ssm_alpha and ssm_beta, unless `type` is a mix.
- experts, experts_used, shared_ffn: a mixture of experts, each of the size `ffn`, and one that all tokens share.
- window, window_interval (gemma3, gpt-oss): the sliding window, which one layer in so many lacks.
- rope_factor, rope_context: by how much `rope_scaling` stretches the context, and from what length.
"""

from dataclasses import dataclass, fields
from typing import Any

from harness import paths
from harness.errors import UserError
from harness.models import hadamard
from harness.models.mixes import MIXES, TYPES
from harness.records import parse_toml

FOLDED_SUFFIX = "-folded"
MIXTURES = ("qwen3moe", "qwen35moe", "gpt-oss")
ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3", "qwen35", *MIXTURES)
ROPE_SCALINGS = ("none", "linear", "yarn", "llama3")

_MAX_SIZE = 1 << 22
_LIMITS = {"layers": 1024, "rope_base": 1 << 40}


@dataclass(frozen=True)
class Shape:
    """One table of models/*.toml, folded or not."""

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
    block: int = 0
    tied: bool = False
    attention_interval: int = 1
    linear_key_heads: int = 0
    linear_value_heads: int = 0
    gate_type: str = "F32"
    experts: int = 0
    experts_used: int = 0
    shared_ffn: int = 0
    window: int = 0
    window_interval: int = 6
    rope_base: int = 10_000_000
    rope_scaling: str = "none"
    rope_factor: int = 1
    rope_context: int = 8192

    def __post_init__(self) -> None:
        choices_of = {
            "arch": ARCHITECTURES,
            "type": (*TYPES, *MIXES),
            "gate_type": TYPES,
            "rope_scaling": ROPE_SCALINGS,
        }
        for key, choices in choices_of.items():
            if getattr(self, key) not in choices:
                raise ValueError(f"{key} must be one of {', '.join(choices)}")
        for field in fields(self):
            number, least = getattr(self, field.name), min(field.default, 1) if isinstance(field.default, int) else 1
            most = _LIMITS.get(field.name, _MAX_SIZE)
            if field.type is int and not (isinstance(number, int) and least <= number <= most):
                raise ValueError(f"{field.name} must be a whole number, at least {least} and at most {most:,}")
        if self.window and self.arch not in ("gemma3", "gpt-oss"):
            raise ValueError("only gemma3 has a window, and gpt-oss")
        if not (0 < self.experts_used <= self.experts if self.arch in MIXTURES else not self.experts):
            raise ValueError(
                f"{', '.join(MIXTURES)} need experts and as many or fewer experts_used; no others have any"
            )
        if bool(self.shared_ffn) != (self.arch == "qwen35moe"):
            raise ValueError("qwen35moe needs a shared_ffn, and no other has one")
        if self.rope_scaling == "llama3" and self.arch != "llama":
            raise ValueError("only llama has the rope_scaling llama3")
        if self.arch == "qwen2" and self.heads * self.head_size != self.hidden:
            raise ValueError("in qwen2, hidden must be heads times head_size")
        if self.folded and not self.foldable:
            raise ValueError(f"folding needs a block, and one of the architectures {', '.join(hadamard.ARCHITECTURES)}")

    @property
    def hybrid(self) -> bool:
        """Whether it has layers of linear attention."""
        return self.arch in ("qwen35", "qwen35moe")

    @property
    def foldable(self) -> bool:
        return bool(self.block) and self.arch in hadamard.ARCHITECTURES

    @property
    def spec(self) -> str:
        """The name that `get` takes for this shape."""
        return self.name + FOLDED_SUFFIX * self.folded


def _tables() -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = {}
    for path in sorted(paths.data("models").glob("*.toml")):
        try:
            for name, table in parse_toml(path).items():
                inherited = tables[table.pop("like")] if "like" in table else {}
                tables[name] = inherited | table
        except KeyError as error:
            raise UserError(f"{path}: `like` names {error}, which is not an earlier shape.") from None
        except (TypeError, ValueError) as error:
            raise UserError(f"{path}: {error}. harness/models/shapes.py describes the format.") from None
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
        raise UserError(
            f"the shape {name!r} is not valid: {error}. harness/models/shapes.py describes the format."
        ) from None
