"""`harness quality`: what transformed attention does to a real model's decode steps.

The start of each text is read as an exact prompt, and its next tokens are decoded one by one: with exact attention, and
then at each budget with all layers transformed. One more run can transform the prompt instead.
A prompt's KV cache is kept in the cache's states/, which takes 0.3 GB a text for a 360M model at 8192 tokens.
"""

import hashlib
import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import scipy

from harness.attention import retrieval
from harness.attention.config import CONTROL, PROMPT, Quality
from harness.attention.model import REWIND, Decoded, Model, Text
from harness.attention.quality_result import FORMAT, KIND, ModelResult, Proof, Result, RetrievalRun, TextRun
from harness.attention.reference import Array
from harness.attention.result import EXACT
from harness.console import note
from harness.errors import CheckFailed
from harness.execute.conditions import Conditions
from harness.models import inspect

_EXACT_OP = "FLASH_ATTN_EXT"
_TRANSFORMED_OP = "ATTN_TRANSFORM"


def _nodes(ops: dict[str, int]) -> tuple[int, int]:
    return ops.get(_EXACT_OP, 0), ops.get(_TRANSFORMED_OP, 0)


def _prove_prompt(proof: Proof, budget: str) -> None:
    exact, transformed = proof.prompt_exact_nodes, proof.prompt_transformed_nodes
    # The last ubatch of a prompt may be too short, and has as many nodes as a step.
    wholly = transformed > 0 and exact * proof.steps <= proof.exact_nodes
    taken = wholly if budget == PROMPT else transformed == 0
    if not taken:
        raise CheckFailed(
            f"the prompt of the run '{budget}' did not take its path: it had {transformed} nodes of "
            f"{_TRANSFORMED_OP} and {exact} of {_EXACT_OP}. docs/using.md lists the prompts that stay exact."
        )


def prove(decoded: Decoded, steps: int, budget: str) -> Proof:
    """Raises CheckFailed unless every layer of every step took the path that `budget` stands for."""
    counts = decoded.counts
    share = counts["n_rows_exact"] / counts["n_rows"] if counts["n_rows"] else 1.0
    proof = Proof(steps, *_nodes(decoded.ops), counts["n_tokens"], share, *_nodes(decoded.prompt_ops))
    _prove_prompt(proof, budget)
    if budget in (EXACT, PROMPT):
        taken = proof.exact_nodes > 0 and proof.transformed_nodes == proof.transformed_steps == 0
    else:
        taken = proof.transformed_nodes > 0 and proof.exact_nodes == 0 and proof.transformed_steps == steps
    if not taken:
        raise CheckFailed(
            f"the run '{budget}' did not take its path in all of its {steps} steps: {proof.transformed_steps} were "
            f"transformed, with {proof.transformed_nodes} nodes of {_TRANSFORMED_OP} and {proof.exact_nodes} of "
            f"{_EXACT_OP}. docs/using.md lists the models that llama.cpp declines to transform."
        )
    if not np.isfinite(decoded.logits).all():
        raise CheckFailed(f"the run '{budget}' gave logits that are not finite")
    return proof


def compare(exact: Array, logits: Array, targets: Sequence[int]) -> tuple[float, float, list[float]]:
    """Perplexity on the `targets`, the share of top tokens that are `exact`'s, and each step's KL divergence."""
    divergences, losses = [], []
    for theirs, ours, target in zip(exact, logits, targets, strict=True):
        p, q = (scipy.special.log_softmax(row.astype(np.float64)) for row in (theirs, ours))
        divergences.append(float(np.exp(p) @ (p - q)))
        losses.append(-q[target])
    same_top = float(np.mean(exact.argmax(axis=1) == logits.argmax(axis=1)))
    return math.exp(statistics.fmean(losses)), same_top, divergences


def run(models: Sequence[Model], texts: Sequence[Text], filler: Text, config: Quality, path: Path) -> Result:
    """Saves the result to `path` after each run. `filler` is the text in which the retrieval test hides its keys."""
    length = config.tokens - config.steps
    # One token more than is decoded, as the last step's target. A text that is too short is refused before any work.
    tokens = [[model.first_tokens(text, config.tokens + 1) for text in texts] for model in models]
    haystacks = [retrieval.haystack(model, filler, config.retrieval, length) for model in models]
    hashes = {text.name: hashlib.sha256(text.content.encode()).hexdigest() for text in (*texts, filler)}
    result = Result(KIND, FORMAT, datetime.now(UTC).isoformat(), Conditions.of(models[0].build), config, hashes)
    result.save(path)

    def runs(model: Model, label: str, prefix: list[int], steps: list[int]) -> Iterator[tuple[str, Array, Proof]]:
        for budget in dict.fromkeys((EXACT, CONTROL, *config.limits)):
            note(f"{model.path.name}, {label}, {budget}")
            decoded = model.decode(prefix, steps, None if budget == EXACT else budget, config.cache)
            yield budget, decoded.logits, prove(decoded, len(steps) - steps.count(REWIND), budget)
            result.save(path)

    for model, tokenized, haystack in zip(models, tokens, haystacks, strict=True):
        info = inspect.validate(model.path)
        record = ModelResult(model.path.name, model.sha256, sorted(info.types), info.random_weights)
        result.models.append(record)
        for text, each in zip(texts, tokenized, strict=True):
            for budget, logits, proof in runs(model, text.name, each[:length], each[length:-1]):
                if budget == EXACT:
                    exact = logits
                perplexity, same_top, divergences = compare(exact, logits, each[length + 1 :])
                kept = [] if budget == EXACT else divergences
                record.texts.append(TextRun(text.name, budget, proof, perplexity, same_top, kept))
        for budget, logits, proof in runs(model, "retrieval", haystack.prefix, haystack.steps):
            record.retrieval.append(RetrievalRun(budget, proof, haystack.found(logits), haystack.probabilities(logits)))
    result.finished = True
    result.save(path)
    return result
