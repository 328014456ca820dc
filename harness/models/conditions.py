"""patches/conditions/NAME.toml: what a patch needs of a model and a card.

- helps: what it speeds up, in a few words.
- tokens: the fewest and the most tokens of a step that it takes. Without it, any number.
- only_with: a flag or a use that it needs, and of which a file says nothing.
- sm: the lowest and the highest SM number.
- reads: the weights that its kernels take: `dims` is 2 for matrices and 3 for experts, of one of the `types`.
  `types_of` names the patch whose types these are.
- [[needs]]: a `tensor` or a `key`, each a regular expression for the whole name, with the architecture's prefix left
  out. A key's value must be `one_of` a list, or `within` two numbers. With `absent` there must be no such name.
  `otherwise` says why the patch does not apply.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from harness.build import gpu
from harness.models.facts import Facts, Weights
from harness.records import read_toml
from harness.source.series import Series

_MANUAL = "harness.models.conditions.py"


def _require_bounds(*pairs: list[int] | None) -> None:
    if any(pair is not None and len(pair) != 2 for pair in pairs):
        raise ValueError("`tokens`, `sm` and `within` take two numbers")


@dataclass(frozen=True)
class Need:
    otherwise: str
    tensor: str | None = None
    key: str | None = None
    one_of: list[int | str] | None = None
    within: list[int] | None = None
    absent: bool = False

    def __post_init__(self) -> None:
        if (self.tensor is None) == (self.key is None):
            raise ValueError("each of [[needs]] has either a `tensor` or a `key`")
        _require_bounds(self.within)

    def is_met(self, model: Facts) -> bool:
        named: dict[str, Any] = model.keys if self.key else {tensor.name: tensor for tensor in model.tensors}
        values = [value for name, value in named.items() if re.fullmatch(self.key or str(self.tensor), name)]
        return any(map(self._accepts, values)) != self.absent

    def _accepts(self, value: Any) -> bool:
        if self.within:
            return isinstance(value, int | float) and self.within[0] <= value <= self.within[1]
        return self.one_of is None or value in self.one_of


@dataclass(frozen=True)
class Reads:
    dims: int
    types: list[str] = field(default_factory=list)
    types_of: str | None = None


@dataclass(frozen=True)
class Conditions:
    helps: str
    tokens: list[int] | None = None
    only_with: str | None = None
    sm: list[int] | None = None
    reads: Reads | None = None
    needs: list[Need] = field(default_factory=list)

    def __post_init__(self) -> None:
        _require_bounds(self.tokens, self.sm)

    def takes(self, tokens: int) -> bool:
        """Whether it runs in a step of so many tokens."""
        return self.tokens is None or self.tokens[0] <= tokens <= self.tokens[1]

    def runs_on(self, arch: str) -> bool:
        return self.sm is None or self.sm[0] <= gpu.number(arch) <= self.sm[1]

    def weights(self, model: Facts) -> set[Weights]:
        """Those that its kernels would read."""
        reads = self.reads
        return {
            each for each in model.read_by_a_token() if reads and each.dims == reads.dims and each.type in reads.types
        }

    def objection(self, model: Facts, arch: str) -> str | None:
        """Why the patch does not apply, if it does not."""
        if unmet := next((need for need in self.needs if not need.is_met(model)), None):
            return unmet.otherwise
        if self.reads and not self.weights(model):
            found = sorted({each.type for each in model.read_by_a_token() if each.dims == self.reads.dims})
            return f"it takes none of these weights' types: {', '.join(found)}"
        if self.sm and not self.runs_on(arch):
            return f"it needs sm_{self.sm[0]}{'' if self.sm[0] == self.sm[1] else ' or later'}"
        return None


def load(series: Series, name: str) -> Conditions | None:
    """A patch's conditions, if it has any."""
    path = series.root / "patches" / "conditions" / f"{name}.toml"
    if not path.exists():
        return None
    found = read_toml(Conditions, path, _MANUAL)
    if found.reads and found.reads.types_of:
        other = read_toml(Conditions, path.with_stem(found.reads.types_of), _MANUAL).reads
        return replace(found, reads=replace(found.reads, types=other.types if other else []))
    return found


def idle_on(series: Series, arch: str) -> set[str]:
    """The patches that leave everything to upstream on such a card."""
    return {each.name for each in series.patches if (found := load(series, each.name)) and not found.runs_on(arch)}
