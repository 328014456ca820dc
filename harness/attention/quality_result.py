"""The result file of `harness quality`: every step's divergence, and the proof of each run's path."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness.attention.config import CONTROL, Quality
from harness.execute.conditions import Conditions
from harness.result_file import read, write

KIND = "attention-quality"
FORMAT = 2
"""Format 1 has no run with a transformed prompt, and takes the defaults."""


@dataclass(frozen=True)
class Proof:
    """The attention nodes that a run's steps and prompt computed, and llama.cpp's own counts of what it transformed."""

    steps: int
    exact_nodes: int
    transformed_nodes: int
    transformed_steps: int
    exact_share_of_rows: float
    prompt_exact_nodes: int = 0
    prompt_transformed_nodes: int = 0


@dataclass(frozen=True)
class TextRun:
    """`divergences` holds each step's KL divergence from exact attention, and is empty for that itself."""

    text: str
    budget: str
    proof: Proof
    perplexity: float
    same_top: float
    divergences: list[float]

    @property
    def kl(self) -> float:
        return statistics.fmean(self.divergences or [0])


@dataclass(frozen=True)
class RetrievalRun:
    """`probabilities` holds what the model gave to each key's whole answer."""

    budget: str
    proof: Proof
    found: list[str]
    probabilities: dict[str, float]


@dataclass
class ModelResult:
    name: str
    sha256: str
    types: list[str]
    random_weights: bool
    texts: list[TextRun] = field(default_factory=list)
    retrieval: list[RetrievalRun] = field(default_factory=list)

    def kl(self, budget: str) -> float | None:
        """The mean over the texts that have run."""
        means = [run.kl for run in self.texts if run.budget == budget]
        return statistics.fmean(means) if means else None

    def excess(self, budget: str) -> float | None:
        """The divergence beyond that of rounding. A file that has no control counts all of it."""
        kl = self.kl(budget)
        return None if kl is None else max(0, kl - (self.kl(CONTROL) or 0))


@dataclass
class Result:
    """`texts` holds the SHA-256 of each text."""

    kind: str
    format: int
    started: str
    conditions: Conditions
    config: Quality
    texts: dict[str, str]
    finished: bool = False
    models: list[ModelResult] = field(default_factory=list)

    def failures(self) -> list[str]:
        if not self.finished:
            return ["the run was not finished. Run `harness quality` again; the prompts that it read are kept."]
        return [
            f"{model.name} at {budget}: a KL divergence of {kl:.4f} is above {limit:g}"
            + (f", besides the {floor:.4f} of rounding" if (floor := model.kl(CONTROL)) else "")
            for model in self.models
            for budget, limit in self.config.limits.items()
            if (kl := model.excess(budget) or 0) > limit
        ]

    def save(self, path: Path) -> None:
        write(path, asdict(self))


def load(path: Path) -> Result:
    return read(path, Result, KIND, FORMAT, "harness quality")
