"""llama-server gives the same tokens and probabilities whether the device or the host chooses the candidates.

Two servers get the same seeded requests. Each request has several prompts, so both see the same batches, and so the
same logits.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.check.pool import FEW_THREADS, TIMEOUT_SECONDS, Outcome, Pool
from harness.console import note
from harness.execute import server
from harness.execute.arms import Arm, offload_device
from harness.models import synth

Request = Mapping[str, Any]

# On the CPU the server would not use shortlists by itself.
ON_ANY_DEVICE = {"LLAMA_SHORTLIST_ON_CPU": "1"}
ON_THE_HOST = "--no-backend-sampling"

_PROMPTS = [[300, 301, 302, 303, 304, 305], [400], [450, 7, 9], [500, 501]]
_FIXED = {"n_predict": 12, "return_tokens": True, "cache_prompt": False}
# The host sums a row's probabilities in the order in which its sort happens to leave them.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Setup:
    """`flags` are the server's, with {model} for the model's file."""

    name: str
    model: str
    flags: str = ""


def add(pool: Pool, setups: Sequence[Setup], requests: Sequence[Request], arm: Arm) -> None:
    if not (arm.build.bin / server.PROGRAM).is_file():
        note(f"this build has no {server.PROGRAM}, so its sampling is not checked")
        return
    for setup in setups:
        pool.check(f"server {setup.name}", arm.name, partial(_compare, setup, requests, arm))


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
    if ours["tokens"] != theirs["tokens"] or not ours["tokens"]:
        yield f"the tokens are {ours['tokens']}, and on the host {theirs['tokens']}"
    found, wanted = _probabilities(ours), _probabilities(theirs)
    if found.keys() != wanted.keys() or not all(math.isclose(found[k], wanted[k], rel_tol=_TOLERANCE) for k in found):
        yield "the probabilities differ from the host's"


def _label(request: Request) -> str:
    return " ".join(f"{field}={value}" for field, value in request.items()) or "the defaults"


def _probabilities(answer: dict[str, Any]) -> dict[tuple[int, int], float]:
    """By step and token."""
    found = {}
    for step, drawn in enumerate(answer.get("completion_probabilities", ())):
        for token in (drawn, *drawn.get("top_probs", drawn.get("top_logprobs", ()))):
            found[step, token["id"]] = token["prob"] if "prob" in token else math.exp(token["logprob"])
    return found


def _compare(setup: Setup, requests: Sequence[Request], arm: Arm) -> Outcome:
    model = synth.ensure(setup.model)
    command = [
        *(str(arm.build.bin / server.PROGRAM), "-m", str(model), "-dev", offload_device(arm.build)),
        *("-np", str(len(_PROMPTS)), "-c", "2048", "-t", "1", "-fit", "off", "--cache-ram", "0"),
        *(word.format(model=model) for word in setup.flags.split()),
    ]

    def answers(*flags: str) -> list[list[dict[str, Any]]]:
        with server.running([*command, *flags], arm.env(**FEW_THREADS, **ON_ANY_DEVICE), TIMEOUT_SECONDS) as running:
            return [
                running.complete({"prompt": _PROMPTS, "seed": seed, **_FIXED, **each})
                for seed, each in enumerate(requests)
            ]

    problems, cases = [], 0
    for request, ours, theirs in zip(requests, answers(), answers(ON_THE_HOST), strict=True):
        for pair in zip(ours, theirs, strict=True):
            problems += [f"{_label(request)}: {difference}" for difference in differences(*pair)]
            cases += 1
    return Outcome(cases, problems)
