"""The report of `harness quality`: for each model, its texts and then its budgets."""

import statistics

from harness.attention.config import CONTROL, Quality
from harness.attention.quality_result import ModelResult, Result, RetrievalRun, TextRun
from harness.attention.result import EXACT
from harness.report.tables import Table
from harness.report.text import Report

_TEXTS = ["Text", "Budget", "Exact rows", "Perplexity", "Mean KL", "Largest KL", "Same top token"]
_BUDGETS = ["Budget", "Keys found", "Mean probability", "Mean KL", "Beyond rounding", "Target", "Verdict"]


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
    verdicts = [_smallest(model, config) for model in result.models if result.finished]
    return Report([heading], [table for table in tables if table.rows], verdicts, result.failures())


def _text_cells(run: TextRun) -> list[str]:
    cells = [run.text, run.budget, f"{run.proof.exact_share_of_rows:.1%}", f"{run.perplexity:.3f}"]
    if not run.divergences:
        return [*cells, "", "", ""]
    return [*cells, f"{run.kl:.4f}", f"{max(run.divergences):.3f}", f"{run.same_top:.1%}"]


def _budget_cells(model: ModelResult, run: RetrievalRun, config: Quality) -> list[str]:
    probability = statistics.fmean(run.probabilities.values() or [0])
    cells = [run.budget, f"{len(run.found)} of {len(run.probabilities)}", f"{probability:.3f}"]
    kl, excess, limit = model.kl(run.budget), model.excess(run.budget), config.limits.get(run.budget)
    if kl is None or run.budget == EXACT:
        return [*cells, "", "", "", ""]
    if excess is None or limit is None:
        return [*cells, f"{kl:.4f}", "", "", "control"]
    beyond = "" if model.kl(CONTROL) is None else f"{excess:.4f}"
    return [*cells, f"{kl:.4f}", beyond, f"{limit:g}", "passes" if excess <= limit else "fails"]


def _smallest(model: ModelResult, config: Quality) -> str:
    passing = [
        budget for budget, limit in config.max_kl.items() if (kl := model.excess(budget)) is not None and kl <= limit
    ]
    if not passing:
        return f"{model.name}: no budget passes."
    return f"{model.name}: the smallest budget that passes is {min(passing, key=config.rows)}."
