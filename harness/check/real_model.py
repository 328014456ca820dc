"""A user's model on a real text: the patched arm's predictions are as close to the CPU's as the legacy arm's are.

It decodes 16 passages of text.txt, each with a prompt of 12 tokens and 40 steps. A second row reads prompts of 80
tokens. The patched arm fails if a one-sided paired t-test on the logarithms of the divergences finds it worse at the
level 0.001, or if one passage has ten times the legacy arm's worst.
"""

import itertools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from harness.check import decode
from harness.check.decode import Batch, Decoded, Run, Schedule
from harness.check.logits import Contest, finite, not_finite
from harness.check.pool import Outcome, Pool
from harness.check.trial import Array
from harness.execute.arms import Arm, device

TEXT = Path(__file__).with_name("text.txt")
# Tokens that share a cache share its rounding errors, so the noise is taken over passages that each start afresh.
PASSAGES = 16
STEPS = 40
PROMPT = 12
LONG_PROMPT = 80

_FALSE_ALARMS = 0.001
_OUTLIER = 10  # A few broken passages would pass the test, since they add to its noise.


def add(pool: Pool, models: Sequence[Path], contest: Contest, scratch: Path) -> None:
    """With no GPU there is one arm, whose logits have to be finite."""
    on_gpu, threads = contest.patched.build.cuda, str(len(os.sched_getaffinity(0)))
    ways = {"": (STEPS, ("--prompt", str(PROMPT))), ", prompts": (1, ("--prompt", str(LONG_PROMPT), "--prompt-logits"))}
    for model, way in itertools.product(models, ways if on_gpu else [""]):
        name = f"{'kl' if on_gpu else 'finite'} {model.name}{way}"
        if not pool.wants(name, contest.patched.name):
            continue
        steps, flags = ways[way]
        run = Run(model, Schedule(1, steps), options=("--text", TEXT, "--repeat", str(PASSAGES), *flags))
        start = partial(_start, pool, run, Path(tempfile.mkdtemp(dir=scratch)))
        cpu = start(contest.pin, "CPU", ("--threads", threads), {"OMP_THREAD_LIMIT": threads})
        arms = [start(arm, device(arm.build), (), {}) for arm in (contest.patched, contest.legacy) if on_gpu]
        pool.check(name, contest.patched.name, partial(_wait, cpu, arms))


def judge(cpu: Decoded, patched: Decoded, legacy: Decoded) -> Outcome:
    """A one-sided paired t-test on the passages' mean divergences."""
    from scipy import stats  # It takes a second to load.

    if problems := not_finite({"patched": patched, "legacy": legacy, "CPU's": cpu}):
        return Outcome(patched.tokens, problems)
    ours, theirs = (divergences(cpu, arm).reshape(PASSAGES, -1).mean(axis=1) for arm in (patched, legacy))
    # On a log scale, so that a large error, which differs more from passage to passage, does not hide in its own noise.
    excess = np.log(ours + 1e-12) - np.log(theirs + 1e-12)
    margin = stats.t.isf(_FALSE_ALARMS, PASSAGES - 1) * excess.std(ddof=1) / np.sqrt(PASSAGES)
    ratio, limit = float(np.exp(excess.mean())), float(np.exp(margin))
    summary = (
        f"KL from the CPU: patched {ours.mean():.3g}, legacy {theirs.mean():.3g}; "
        f"a typical passage has {ratio:.2f} times legacy's, and noise allows {limit:.2f}"
    )
    figures = {"patched_kl": float(ours.mean()), "legacy_kl": float(theirs.mean()), "ratio": ratio, "limit": limit}
    problems = [] if ratio <= limit else [summary]
    if ours.max() > _OUTLIER * theirs.max():
        problems.append(f"passage {ours.argmax()} has a KL of {ours.max():.3g}, and legacy's worst {theirs.max():.3g}")
    return Outcome(patched.tokens, problems, summary, figures)


def divergences(reference: Decoded, actual: Decoded) -> Array:
    """The KL divergence of each token's prediction from the reference's, in nats."""
    rows = zip(map(_log_softmax, decode.logits(reference)), map(_log_softmax, decode.logits(actual)), strict=True)
    return np.array([max(0.0, np.exp(p) @ (p - q)) for p, q in rows])


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result


def _start(
    pool: Pool, run: Run, folder: Path, arm: Arm, device_name: str, flags: tuple[str, ...], env: dict[str, str]
) -> Batch[None]:
    run = replace(run, out=folder / f"{arm.name}.{device_name}", options=(*run.options, *flags))
    return Batch(pool, arm, device_name, {None: run}, env)


def _wait(cpu: Batch[None], arms: Sequence[Batch[None]]) -> Outcome:
    return judge(cpu[None], *(arm[None] for arm in arms)) if arms else finite([cpu[None]])
