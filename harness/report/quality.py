"""The report of `harness quality`: for each model, its texts and then its budgets."""

import statistics

from harness.attention.config import Quality
from harness.attention.quality_result import ModelResult, Result, RetrievalRun, TextRun
from harness.report.tables import Table
from harness.report.text import Report

_TEXTS = ["Text", "Budget", "Exact rows", "Perplexity", "Mean KL", "Largest KL", "Same top token"]
_BUDGETS = ["Budget", "Keys found", "Mean probability", "Mean KL", "Target", "Verdict"]


def of(result: Result) -> Report:
    config, tables = result.config, []
    for model in result.models:
        title = f"{model.name} ({', '.join(model.types)}{', random weights' if model.random_weights else ''})"
        tables += [
            Table(title, _TEXTS, list(map(_text_cells, model.texts))),
            Table(f"{title}, over all texts", _BUDGETS, [_budget_cells(model, run, config) for run in model.retrieval]),
        ]
    heading = (
        f"Transformed against exact attention on the {result.conditions.gpu or 'CPU'}: "
        f"the last {config.steps} of {config.tokens} tokens, one decode step each. "
        f"The KV cache is {config.cache}."
    )
    return Report([heading], [table for table in tables if table.rows], failures=result.failures())


def _text_cells(run: TextRun) -> list[str]:
    cells = [run.text, run.budget, f"{run.proof.exact_share_of_rows:.1%}", f"{run.perplexity:.3f}"]
    if not run.divergences:
        return [*cells, "", "", ""]
    return [*cells, f"{run.kl:.4f}", f"{max(run.divergences):.3f}", f"{run.same_top:.1%}"]


def _budget_cells(model: ModelResult, run: RetrievalRun, config: Quality) -> list[str]:
    probability = statistics.fmean(run.probabilities.values() or [0])
    cells = [run.budget, f"{len(run.found)} of {len(run.probabilities)}", f"{probability:.3f}"]
    kl, limit = model.kl(run.budget), config.max_kl.get(run.budget)
    if kl is None or limit is None:
        return [*cells, "", "", ""]
    return [*cells, f"{kl:.4f}", f"{limit:g}", "passes" if kl <= limit else "fails"]
