import json
import re
from pathlib import Path

import pytest

from harness import paths
from harness.cli.main import main
from harness.measure import result
from harness.report.analysis import findings

RESULTS = paths.data("bench") / "results"
EARLIER = Path(__file__).with_name("earlier")


def report(capsys, *args):
    with pytest.raises(SystemExit) as ending:
        main(["report", *map(str, args), "--format", "markdown"])
    return ending.value.code, capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "status", "figure"),
    [
        (RESULTS / "h200.json", 1, "2.028x"),
        (RESULTS / "h200-declined.json", 0, "1.246x"),
        (RESULTS / "h200-prompts.json", 0, "3.196x"),
        (RESULTS / "h200-streams.json", 0, "4.598x"),
        (RESULTS / "h100-experts.json", 0, "2.049x"),
        (RESULTS / "h100-ampere.json", 0, "1.544x"),
        (RESULTS / "h100-checks-kl.json", 0, "0.00545"),
        (RESULTS / "h100-checks-attention.json", 0, "racecheck gemm-prompt"),
        (RESULTS / "h100-checks-ampere-models.json", 0, "0.00907"),
        (RESULTS / "attention-eval-h100-rotate.json", 0, "0.9791"),
        (RESULTS / "h100-prompts.json", 0, "3.160x"),
        (RESULTS / "h100-experts-prompts.json", 0, "2.161x"),
        (RESULTS / "h100-long-prompt.json", 0, "1.966x"),
        (RESULTS / "h100-lossy-prompt.json", 0, "1.028x"),
        (RESULTS / "h100-columns.json", 0, "3.282x"),
        (RESULTS / "h100-checks-full.json", 0, "setup 600-token-prompt"),
        (RESULTS / "h100-checks-sanitizers.json", 0, "0.00538"),
        (RESULTS / "h200-checks.json", 0, "setup lagging-device"),
        (RESULTS / "h100.json", 0, "2.372x"),
        (RESULTS / "h100-depth.json", 0, "2.185x"),
        (RESULTS / "h100-serve.json", 0, "1.579x"),
        (RESULTS / "h100-checks.json", 0, "endurance 2b-folded"),
        (RESULTS / "attention-eval-h100.json", 0, "0.9590"),
        (RESULTS / "attention-eval-h100-step.json", 0, "0.8375"),
        (RESULTS / "attention-quality-135m.json", 0, "0.0039"),
        (RESULTS / "attention-quality-360m.json", 0, "0.0119"),
        (RESULTS / "attention-quality-135m-q8.json", 0, "0.0035"),
        (RESULTS / "attention-quality-360m-q8.json", 0, "0.0084"),
        (RESULTS / "attention-quality-135m-prompt.json", 0, "0.0066"),
        (RESULTS / "attention-quality-granite.json", 0, "0.0056"),
        (RESULTS / "fold-quality.json", 0, "12.404"),
        (EARLIER / "eval.json", 0, "0.9653"),
        (EARLIER / "quality.json", 1, "0.0346"),
    ],
    ids=lambda value: value.stem if isinstance(value, Path) else "",
)
def test_a_published_result_opens_with_its_figure_and_its_verdict(capsys, path, status, figure):
    code, text = report(capsys, path)
    assert (code, figure in text) == (status, True)


def test_a_patch_without_kernels_is_not_called_unseen(capsys):
    assert "a kernel of: argmax, cumsum." in report(capsys, RESULTS / "h100-serve.json")[1]


def test_a_patch_without_a_toggle_is_seen_in_a_file_of_format_1(capsys):
    assert " attn-cuda " in report(capsys, RESULTS / "h100-depth.json")[1].partition("lossy 1/8")[2]


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.stem)
def test_no_meaning_rests_on_the_order_of_keys(capsys, tmp_path, path):
    (tmp_path / "sorted.json").write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert report(capsys, tmp_path / "sorted.json") == report(capsys, path)


@pytest.mark.parametrize(
    ("label", "file", "name"),
    [
        ("Llama 8B Q4_K_M", "h200", "llama-8b-q4_k_m tg128"),
        ("Gemma 3 12B Q4_K_M", "h200", "gemma-12b-q4_k_m tg128"),
        ("Qwen3.5 27B Q4_K_M", "h200", "27b-q4_k_m tg128"),
        ("Llama 8B Q8_0", "h200", "llama-8b-q8_0 tg128"),
        ("Llama 8B Q4_K_M, after 16,384 tokens", "h200", "llama-8b-q4_k_m tg128 at 16384 f16"),
        ("Qwen3.5 9B Q2_0, folded", "h200", "9b-folded tg128"),
        ("Llama 8B Q4_K_M, a prompt of 512", "h100-prompts", "llama-8b-q4_k_m pp512"),
        ("Llama 8B Q4_K_M, a prompt of 32,768", "h100-prompts", "llama-8b-q4_k_m pp32768"),
        ("Qwen3.5 9B Q4_K_M, a prompt of 512", "h100-prompts", "9b-q4_k_m pp512"),
        ("Qwen3 30B-A3B Q4_K_M", "h100-experts", "qwen3-30b-a3b-q4_k_m tg128"),
        ("Qwen3.5 35B-A3B Q4_K_M", "h100-experts", "35b-a3b-q4_k_m tg128"),
        ("gpt-oss 20B", "h100-experts", "gpt-oss-20b tg128"),
        ("gpt-oss 20B, a prompt of 512", "h100-experts-prompts", "gpt-oss-20b pp512"),
        ("`llama-server`, Llama 8B Q4_K_M, 32 clients", "h200-streams", "llama-8b-q4_k_m stream128x32 -np 32 -c 32768"),
    ],
)
def test_the_readme_gives_each_model_its_own_figures(label, file, name):
    (row,) = (found for found in findings(result.load(RESULTS / f"{file}.json")) if found.row.name == name)
    cells = f"{row.rate('legacy'):,.0f} | {row.rate('patched'):,.0f} | **{row.speedup().ratio:.2f}x**"
    assert f"| {label} | {cells} |" in (paths.PACKAGE.parent / "README.md").read_text(encoding="utf-8")


def test_the_readme_and_the_manual_quote_the_result_files():
    names = ("h200", "h200-prompts", "h200-streams", "h100-experts")
    names += ("h100-prompts", "h100-experts-prompts", "h100-long-prompt")
    rows = [row for name in names for row in findings(result.load(RESULTS / f"{name}.json"))]
    measured = {
        (f"{row.rate('legacy'):,.0f}", f"{row.rate('patched'):,.0f}", f"{row.speedup().ratio:.2f}")
        for row in rows
        if row.row.model
    }
    for page, count in (("README.md", 14), ("docs/results.md", 49)):
        text = (paths.PACKAGE.parent / page).read_text(encoding="utf-8")
        quoted = re.findall(r"\| ([\d,]+) \| ([\d,]+) \| \**(\d+\.\d\d)", text)
        assert len(quoted) == count
        assert set(quoted) <= measured
