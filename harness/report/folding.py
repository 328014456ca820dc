"""A record of what folding does to a real model's perplexity, as upstream's tools measured it, and its report."""

from dataclasses import dataclass
from pathlib import Path

from harness.report.tables import Table
from harness.report.text import Report
from harness.result_file import read

KIND = "fold-quality"
FORMAT = 1


@dataclass(frozen=True)
class Text:
    file: str
    sha256: str
    chunks: int
    context: int


@dataclass(frozen=True)
class Row:
    """The divergence and the top token are against the first row, which has neither."""

    type: str
    folded: bool
    perplexity: float
    perplexity_error: float
    kl_divergence: float | None = None
    kl_error: float | None = None
    same_top_percent: float | None = None


@dataclass(frozen=True)
class Result:
    kind: str
    format: int
    model: str
    model_revision: str
    random_weights: bool
    block: int
    upstream: str
    device: str
    converter: dict[str, str]
    text: Text
    commands: list[str]
    notes: list[str]
    rows: list[Row]


def load(path: Path) -> Result:
    return read(path, Result, KIND, FORMAT, "llama-perplexity")


def report(result: Result) -> Report:
    text = result.text
    conditions = [
        f"{result.model}{' (random weights)' * result.random_weights}, folded in blocks of {result.block}",
        f"{result.device}: {text.chunks} chunks of {text.context} tokens of {text.file}",
    ]
    table = Table(
        "Folding", ["Type", "Folded", "Perplexity", "KL divergence", "Same top token"], list(map(_cells, result.rows))
    )
    return Report(conditions, [table] if table.rows else [], [*result.notes, *result.commands])


def _cells(row: Row) -> list[str]:
    return [
        row.type,
        "yes" if row.folded else "no",
        f"{row.perplexity:,.3f} +- {row.perplexity_error:,.3f}",
        "" if row.kl_divergence is None else f"{row.kl_divergence:.4f} +- {row.kl_error or 0:.4f}",
        "" if row.same_top_percent is None else f"{row.same_top_percent:.1f}%",
    ]
