"""The shapes, settings and thresholds in eval/."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from harness import paths
from harness.attention.result import Shape
from harness.errors import UserError
from harness.records import read_toml

CACHES = ("f16", "q8_0")
"""The types of KV cache in which `quality` runs. CUDA transforms no other quantized one."""

CONTROL = "1/1"
"""This budget loses nothing, so its divergence is that of rounding alone."""

PROMPT = "prompt"
"""The run whose prompt is transformed, and whose decode steps are exact."""

_LEAST_ROWS = 16
_MANUAL = "harness/attention/config.py"


@dataclass(frozen=True)
class Setting:
    """A version of the ladder, and the fields of `ggml_attn_params` that differ from its defaults."""

    name: str
    version: str
    options: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Requirement:
    """A run that includes this shape and these inputs fails unless a setting of the version passes there."""

    version: str
    inputs: str
    shape: Shape


@dataclass(frozen=True)
class Layout:
    """The heads of a problem, whether a causal mask hides later rows, and how many rows have queries if not all."""

    shape: Shape
    heads: int = 1
    kv_heads: int = 1
    causal: bool = False
    queries: int | None = None


@dataclass(frozen=True)
class Extent:
    """The `shapes` have one head and no mask. The `prompts` are as a model has them."""

    trials: int
    shapes: list[Shape]
    prompts: list[Layout]

    def __post_init__(self) -> None:
        if self.trials < 1 or not self.shapes:
            raise ValueError("it needs a trial and a shape")


@dataclass(frozen=True)
class Evaluation(Extent):
    threshold: float
    types: list[str]
    inputs: list[str]
    precheck: Extent
    setting: list[Setting] = field(default_factory=list)
    must_pass: list[Requirement] = field(default_factory=list)


@dataclass(frozen=True)
class Retrieval:
    """The text gets one `question` and its `answer` for each key. Each question is then asked again at its end."""

    text: str
    question: str
    answer: str
    keys: list[str]

    def __post_init__(self) -> None:
        if not self.keys or "{key}" not in self.question or "{number}" not in self.answer:
            raise ValueError("the retrieval needs keys, a {key} in its question and a {number} in its answer")
        if len(set(self.keys)) < len(self.keys):
            raise ValueError("a key of the retrieval is there twice")


@dataclass(frozen=True)
class Quality:
    """The last `steps` of `tokens` are decoded one by one. The texts are files of the pinned upstream."""

    tokens: int
    steps: int
    texts: list[str]
    max_kl: dict[str, float]
    retrieval: Retrieval
    cache: str = "f16"
    prompt: bool = False
    max_prompt_kl: float = 0.002

    def __post_init__(self) -> None:
        if self.cache not in CACHES:
            raise UserError(f"unknown type of KV cache {self.cache!r}. Choose from: {', '.join(CACHES)}.")
        if not 2 <= self.steps < self.tokens:
            raise UserError(f"cannot decode {self.steps} of {self.tokens} tokens. Take 2 or more, and leave a prompt.")
        if not self.texts or not self.max_kl:
            raise ValueError("it needs a text and a budget")
        for budget in self.max_kl:
            self.rows(budget)

    @property
    def limits(self) -> dict[str, float]:
        """The target of each run that has one."""
        return self.max_kl | ({PROMPT: self.max_prompt_kl} if self.prompt else {})

    def rows(self, budget: str) -> float:
        """How many of the context's rows a budget keeps exact. As for --attn-transform, it is a share or a count."""
        try:
            number = float(Fraction(budget)) if re.fullmatch(r"[\d./]{1,20}", budget) else 0
        except (ValueError, ZeroDivisionError):
            number = 0
        if not (0 < number <= 1 or (budget.isdecimal() and number >= _LEAST_ROWS)):
            raise UserError(
                f"{budget!r} is no budget. Give a share such as 1/8, or a count of {_LEAST_ROWS} rows or more."
            )
        return number * self.tokens if number <= 1 else number

    def targets(self, budgets: Sequence[str]) -> dict[str, float]:
        """Each budget takes the target of the nearest one in `max_kl`."""

        def nearest(budget: str) -> str:
            return min(self.max_kl, key=lambda known: abs(math.log(self.rows(known) / self.rows(budget))))

        return {budget: self.max_kl[nearest(budget)] for budget in budgets}


def evaluation() -> Evaluation:
    return read_toml(Evaluation, paths.data("eval") / "eval.toml", _MANUAL)


def quality() -> Quality:
    return read_toml(Quality, paths.data("eval") / "quality.toml", _MANUAL)
