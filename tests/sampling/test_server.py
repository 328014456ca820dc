"""The real llama-server with `-bs` and without shortlists, and the suites that time sampling."""

from dataclasses import replace

import pytest

from harness import paths
from harness.build import gpu
from harness.cli.main import main
from harness.execute import arms, server
from harness.measure import plan, result, serving, suites
from harness.measure.programs import Programs
from harness.models import synth
from harness.report.analysis import findings

REQUEST = {
    "prompt": [[300, 301], [400], [500, 7, 9]],
    "n_predict": 12,
    "seed": 3,
    "return_tokens": True,
    "cache_prompt": False,
    "ignore_eos": True,
    "post_sampling_probs": True,
}
SETTINGS = [{"temperature": 0}, {}, {"repeat_penalty": 1.2, "logit_bias": [[600, 2]], "n_probs": 3}]


def best(answer):
    return [{top["id"]: top["prob"] for top in step["top_probs"]} for step in answer["completion_probabilities"]]


@pytest.mark.parametrize("target", ["cpu", "emulated-32", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_server_gives_the_hosts_tokens_and_probabilities(target):
    slots = replace(suites.Test.parse("tg12x3"), serving=suites.Serving(True, ()))
    command = serving.command(target.build, synth.ensure("tiny-tied"), slots)
    with server.running([*command, "-t", "1"], target.env("shortlist"), 300) as running:
        for settings in SETTINGS:
            batched, host = (running.complete(REQUEST | settings | {"backend_sampling": on}) for on in (True, False))
            assert [answer["tokens"] for answer in batched] == [answer["tokens"] for answer in host]
            if target.emulator:
                sampled = [launches[-2:] for launches in target.launches() if "TOP_K" in launches]
                assert len(sampled) >= 12
                assert sampled == [["TOP_K", "PLANNED"]] * len(sampled)
    for ours, theirs in zip(batched, host, strict=True):
        assert best(ours) == [pytest.approx(step, rel=1e-4) for step in best(theirs)]


@pytest.mark.usefixtures("cpu_build")
def test_the_serve_suite_times_the_server_in_both_arms(tmp_path, monkeypatch, capsys):
    head, *tables = (paths.data("bench") / "serve.toml").read_text().split("[[serve]]")
    folded = [table for table in tables if "2b-folded" in table]
    small, data = "[[serve]]".join([head, *folded]), paths.data
    for old, new in {"2b-folded": "tiny-tied", "[1, 8, 32]": "[3]", "256": "4", "samples = 3": "samples = 2"}.items():
        small = small.replace(old, new)
    (tmp_path / f"{plan.CPU_SUITE}.toml").write_text(small)
    (tmp_path / "graphs").symlink_to(data("bench") / "graphs")
    (tmp_path / "serve.toml").write_text(small)
    monkeypatch.setattr(paths, "data", lambda name: tmp_path if name == "bench" else data(name))
    monkeypatch.setattr(gpu, "detect", lambda: None)
    output = tmp_path / "run.json"
    with pytest.raises(SystemExit) as ending:
        main(["ab", "--legacy", "--suite", "serve", "--only", "sampling", "--unchecked", "-o", str(output)])
    assert ending.value.code == 0, capsys.readouterr()
    rows = findings(result.load(output))
    assert [found.row.name for found in rows] == ["tiny-tied serve4x3 default", "tiny-tied serve4x3 -bs"]
    assert all(found.is_complete() and found.speedup() for found in rows)


def test_the_sample_suite_fits_all_its_copies_in_one_graph(cpu_build):
    graph = suites.load_graph("sample").bind({"rows": 2, "n": 64, "k": 40, "top_p": 0.95})
    case = replace(suites.load("sample").rows[0].case, graph=graph)
    (timing,) = Programs(arms.patched(cpu_build), 120).time_ops([case])
    assert timing.bytes == 2 * (64 + 5 + 81) * 4
