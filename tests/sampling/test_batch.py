"""Backend sampling in a real context, against the host's samplers, the pin's chains and NumPy."""

import math
from collections import Counter

import numpy as np
import pytest

from harness.execute import arms, trace

from . import reference

COMMON = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temp_ext": [0.8, 0]}
PENALTIES = {"penalties": [16, 1.3, 0.4, 0.2]}
# It names a token twice, and one that the vocabulary lacks.
BIAS = {"bias": [5, 1.5, 6, -math.inf, 700, 3, 5, 2, 99999, 9]}
GREEDY = [
    {"greedy": []},
    {"top_k": 8, "greedy": []},
    {**COMMON, "temp_ext": [0, 0], "greedy": []},
    {"top_p": 0.5, "temp": 0, "dist": 1},
    {**BIAS, "top_k": 5000, "greedy": []},
    {**PENALTIES, "greedy": []},
    {**BIAS, "penalties": [400, 0.7, 2, -0.5], "top_k": 3, "greedy": []},
]
DRAWN = [
    {**COMMON, "dist": 1},
    {**COMMON, "dist": 2},
    {"top_k": 5, "typical": 1, "temp": 3, "dist": 1},
    {"top_k": 300, "top_p": 0.6, "temp": 1.5, "dist": 4},
    {**BIAS, **PENALTIES, "top_k": 20, "min_p": 0.3, "dist": 5},
    {"top_k": 9, "top_p": 0, "dist": 6},
    {"top_k": 9, "min_p": 1, "dist": 7},
]
OTHERS = [
    {"top_p": 0.9, "dist": 1},
    {"top_k": 1025, "dist": 2},
    {"temp": 0.5, "top_k": 20, "dist": 3},
    {"top_k": 20, **PENALTIES, "dist": 4},
    {"top_k": 20, "typical": 0.8, "dist": 5},
    {"top_k": 20, "temp_ext": [0.8, 0.3], "dist": 6},
    {"top_k": 20, "top_p": [0.1, 5], "dist": 7},
]
PIN = ["sampling"]

real = pytest.mark.parametrize("target", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
emulated = pytest.mark.parametrize("target", ["emulated-32"], indirect=True)


def tokens(history):
    return [[row["token"] for row in rows] for rows in history]


@real
@pytest.mark.parametrize("chains", [GREEDY[:1], GREEDY, GREEDY[:3] + DRAWN], ids=["alone", "greedy", "drawn"])
def test_each_sequence_gets_the_hosts_tokens(context, chains):
    seqs = range(len(chains))
    batched, host = (context(chains, place).generate(seqs, 40) for place in ("backend", "host"))
    assert all(row["on_backend"] and row["ids"] for rows in batched for row in rows)
    assert not any(row["on_backend"] for rows in host for row in rows)
    assert tokens(batched) == tokens(host)


@real
def test_room_for_penalized_tokens_grows_with_them(context):
    chains = [{"penalties": [1000, 1.1, 0, 50], "top_k": 4, "dist": 1}]
    batched, host = (tokens(context(chains, place).generate([0], 150)) for place in ("backend", "host"))
    assert batched == host
    assert len({token for (token,) in batched}) == 150


@real
def test_the_pairs_and_the_distribution_are_numpys(context):
    chosen = [
        {"top_k": 6, "temp": 1.0},
        {"top_k": 40, "top_p": 0.7, "temp": 4.0},
        {"top_k": 100, "top_p": 0.95, "min_p": 0.2, "temp": 0.6},
    ] * 4
    batch = [(seq, 400, True) for seq in range(len(chosen))]
    raw = context([None] * len(chosen)).decode(batch)
    sampler = context([{**chain, "dist": seed} for seed, chain in enumerate(chosen)])
    history = []
    for _ in range(150):
        sampler.ask("forget")
        history.append(sampler.decode(batch))

    for kind, chain in enumerate(chosen[:3]):
        logits, row = np.array(raw[kind]["logits"]), history[0][kind]
        ids, probabilities = reference.candidates(logits, **chain)
        dropped = chain["top_k"] - len(ids)
        assert len(ids) > 2
        assert row["ids"] == np.argsort(-logits, kind="stable")[: chain["top_k"]].tolist()
        np.testing.assert_allclose(row["logits"], [*logits[ids] / chain["temp"], *[-np.inf] * dropped], 1e-5)
        np.testing.assert_allclose(row["probs"], [*probabilities, *[0] * dropped], 1e-4)
        drawn = np.array(tokens(history))[:, kind::3]
        assert reference.fits(drawn.ravel(), ids, probabilities)
        assert not reference.fits(drawn.ravel(), ids, probabilities**3 / sum(probabilities**3))
        assert len({tuple(column) for column in drawn.T}) == 4


@real
def test_other_chains_take_the_pins_path_in_the_same_batch(context):
    chains = [*OTHERS, None, DRAWN[0], GREEDY[5], GREEDY[0]]
    mixed, pin, host = (
        context(chains, place, legacy=legacy).generate(range(len(chains)), 6)
        for place, legacy in (("backend", []), ("backend", PIN), ("host", []))
    )
    own = len(OTHERS) + 1
    assert [rows[:own] for rows in mixed] == [rows[:own] for rows in pin]
    assert [rows[own:] for rows in tokens(mixed)] == [rows[own:] for rows in tokens(host)]
    assert [len(history[0][-1]["ids"]) for history in (mixed, pin)] == [1, 0]


def test_rows_reach_their_sequences_through_split_and_reordered_batches(context):
    chains = [DRAWN[0], DRAWN[4], None, DRAWN[3], GREEDY[5]]
    random = np.random.default_rng(0)
    batches = []
    for _ in range(12):
        lengths = {seq: random.choice([1, 1, 3, 11]) for seq in random.permutation(5)[: random.integers(1, 6)]}
        batches.append([(s, random.integers(2048), i == n - 1) for s, n in lengths.items() for i in range(n)])
    batched, host = (list(map(context(chains, place, ubatch=8).decode, batches)) for place in ("backend", "host"))
    assert tokens(batched) == tokens(host)


@real
def test_several_outputs_of_a_sequence_take_successive_draws(context):
    batches = [[(seq, 300 + step + i, True) for seq in (0, 1) for i in range(3 - seq)] for step in range(6)]
    batched, host = (list(map(context(DRAWN[1:3], place, outputs=4).decode, batches)) for place in ("backend", "host"))
    assert all(row["on_backend"] for rows in batched for row in rows)
    assert tokens(batched) == tokens(host)


@real
def test_nodes_and_inputs_do_not_grow_with_the_batch(context):
    def added(count, legacy):
        opened, sizes = context([None] * count, legacy=legacy), []
        for stages in (None, DRAWN[4]):
            for seq in range(count):
                opened.chain(seq, stages and stages | {"bias": [5, 1]})
            opened.generate(range(count), 1)
            sizes.append(opened.ask("stats"))
        return np.array([sizes[1][key] - sizes[0][key] for key in ("nodes", "inputs")])

    assert added(1, legacy=[]).tolist() == added(32, legacy=[]).tolist()
    assert (added(8, legacy=PIN) > 7 * added(1, legacy=PIN)).all()


@real
@pytest.mark.parametrize(("legacy", "reserves"), [([], 0), (PIN, 5)])
def test_a_new_request_keeps_the_graph(context, legacy, reserves):
    opened = context(DRAWN[:2], legacy=legacy)
    opened.generate([0, 1], 3)
    before = opened.ask("stats")
    for request in range(5):
        opened.chain(request % 2, None)
        opened.chain(request % 2, {"top_k": 20 + request, "temp": 1 + request, "dist": request})
        assert len(opened.generate([0, 1], 2)[0][request % 2]["ids"]) == 20 + request
    after = opened.ask("stats")
    assert (after["reserves"] - before["reserves"], after["reused"] - before["reused"]) == (reserves, 10 - reserves)


@real
def test_a_sequence_moves_between_the_paths(context):
    batched, host = context([None, None]), context([None, None])
    for stages in (GREEDY[1], DRAWN[3], {"temp": 2, "top_k": 1, "dist": 1}, DRAWN[4], None, DRAWN[0], GREEDY[0]):
        batched.chain(1, stages)
        host.chain(1, stages, "host")
        for seqs in ([0, 1], [0], [1]):
            assert tokens(batched.generate(seqs, 2)) == tokens(host.generate(seqs, 2))


@real
def test_a_batch_with_no_such_sequence_keeps_its_raw_logits(context):
    idle, plain = (context([None, stages]).generate([0], 2) for stages in (DRAWN[4], None))
    assert idle == plain


@emulated
@pytest.mark.parametrize(("chain", "edits"), [(GREEDY[0], 0), (DRAWN[0], 0), (GREEDY[4], 3), (DRAWN[4], 10)])
def test_top_k_and_one_launch_sample_a_batch_of_any_size(target, context, chain, edits):
    opened = context([chain] * 9)
    for count in (1, 2, 9):
        opened.generate(range(count), 2)
        assert [launches[edits:] for launches in target.launches()] == [["TOP_K", "PLANNED"]] * 2


@emulated
@pytest.mark.parametrize("patch", ["sampling", "sample-tail"])
def test_either_toggle_turns_the_kernel_off_and_keeps_the_tokens(target, context, patch):
    fused = tokens(context(DRAWN[:3]).generate(range(3), 3))
    assert all("PLANNED" in launches for launches in target.launches())
    assert tokens(context(DRAWN[:3], legacy=[patch]).generate(range(3), 3)) == fused
    assert not any("PLANNED" in launches for launches in target.launches())


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["gpu"], indirect=True)
def test_copies_do_not_grow_with_the_batch(target, context):
    def transfers(count):
        def run(env):
            opened = context([DRAWN[4]] * count, env=env)
            opened.generate(range(count), 8)
            opened.child.stdin.close()
            assert opened.child.wait() == 0

        step = trace.last_steps(trace.record(run, arms.patched(target.build)), 1)[0]
        assert step[-1].bytes == count * (2 * 20 + 1) * 4
        return Counter(launch.name for launch in step if launch.name in ("[download]", "[upload]", "upload_input"))

    few, many = transfers(2), transfers(16)
    assert few["[download]"] == many["[download]"] == 1
    assert few.total() == many.total()
