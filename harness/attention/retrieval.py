"""A long text with a number hidden in it for each of several keys, and the questions that ask for them."""

import random
from dataclasses import dataclass

import numpy as np
import scipy

from harness.attention.config import Retrieval
from harness.attention.model import REWIND, Model, Text
from harness.attention.reference import Array
from harness.errors import UserError

# The facts are spread evenly over this part of the text, away from the first block and the recent window.
_DEPTHS = (0.05, 0.95)


@dataclass(frozen=True)
class Haystack:
    """Each question follows the `prefix` alone. `answers` has each key's rows of the logits, and the right tokens."""

    prefix: list[int]
    steps: list[int]
    answers: dict[str, tuple[slice, list[int]]]

    def found(self, logits: Array) -> list[str]:
        """The keys whose whole number greedy decoding would give."""
        return [key for key, (rows, tokens) in self.answers.items() if logits[rows].argmax(axis=1).tolist() == tokens]

    def probabilities(self, logits: Array) -> dict[str, float]:
        """For each key, the chance that sampling gives its whole number."""
        return {
            key: float(scipy.special.softmax(logits[rows].astype(np.float64), axis=1)[:, tokens].diagonal().prod())
            for key, (rows, tokens) in self.answers.items()
        }


def haystack(model: Model, text: Text, config: Retrieval, length: int) -> Haystack:
    """A prefix of `length` tokens."""
    numbers = random.Random(0).sample(range(10_000, 100_000), len(config.keys))
    questions = [config.question.replace("{key}", key) for key in config.keys]
    answered = [q + config.answer.replace("{number}", str(n)) for q, n in zip(questions, numbers, strict=True)]
    _, (ending, *pieces) = model.tokenize([".\n\n", *questions, *answered])
    asked, facts = pieces[: len(questions)], pieces[len(questions) :]

    filler = length - sum(len(fact + ending) for fact in facts)
    if filler < length // 2:
        raise UserError(f"{len(facts)} keys would fill most of a prompt of {length} tokens. Pass a larger --tokens.")
    prefix = model.first_tokens(text, filler)
    for depth, fact in reversed(list(zip(np.linspace(*_DEPTHS, len(facts)), facts, strict=True))):
        place = round(depth * filler)
        prefix[place:place] = fact + ending

    steps: list[int] = []
    answers, rows = {}, 0
    for key, question, fact in zip(config.keys, asked, facts, strict=True):
        answers[key] = (slice(rows + len(question) - 1, rows + len(fact) - 1), fact[len(question) :])
        steps += [*fact[:-1], REWIND]
        rows += len(fact) - 1
    return Haystack(prefix, steps, answers)
