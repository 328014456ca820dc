import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.build import builds, gpu
from harness.build.builds import Build
from harness.check import plan, references
from harness.check.decode import Schedule
from harness.cli.main import main
from harness.models import synth
from harness.source import series
from harness.source.series import Patch


@pytest.fixture(autouse=True)
def small_project(cpu_build: Build, monkeypatch: pytest.MonkeyPatch) -> None:
    """A right and a wrong patch, with few checks, on a machine with no GPU."""
    patches = (Patch("right", toggle="A", ops=("ARANGE",)), Patch("wrong", toggle="B", ops=("NO_SUCH_OP",)))
    two_patches, whole = replace(series.load(), patches=patches), plan.load()
    monkeypatch.setattr(series, "load", lambda: two_patches)
    monkeypatch.setattr(plan, "load", lambda: replace(whole, schedules={"one": Schedule(1, 2)}))
    monkeypatch.setattr(references, "GROUPS", ())
    monkeypatch.setattr(references, "HARD_GROUPS", {})
    monkeypatch.setattr(gpu, "detect", lambda: None)
    monkeypatch.setattr(builds, "ensure", lambda **_: cpu_build)


def check(*args: str) -> object:
    with pytest.raises(SystemExit) as ending:
        main(["check", *args])
    return ending.value.code


def test_passes_and_says_that_no_patch_was_exercised(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert check("--only", "right", "-o", str(tmp_path / "check.json")) == 0
    assert "no CUDA patch was exercised" in capsys.readouterr().out
    document = json.loads((tmp_path / "check.json").read_text())
    assert (document["format"], document["conditions"]["only"]) == (1, "right")
    assert {"ops ARANGE", "finite tiny-folded+lora"} < {result["name"] for result in document["checks"]}


def test_a_failure_has_status_1_and_is_still_written(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert check("--quick", "-o", str(tmp_path / "check.json")) == 1
    assert "failed: ops NO_SUCH_OP (patched)" in capsys.readouterr().err
    assert [result["passed"] for result in json.loads((tmp_path / "check.json").read_text())["checks"]] == [True, False]


def test_rows_are_chosen_by_name_and_a_model_adds_one(tmp_path: Path) -> None:
    model, output = synth.ensure("tiny-llama3"), tmp_path / "check.json"
    assert check("--quick", "-m", str(model), "--row", "ARANGE (patched)", "--row", ".gguf", "-o", str(output)) == 0
    assert [result["name"] for result in json.loads(output.read_text())["checks"]] == [
        "ops ARANGE",
        f"finite {model.name}",
    ]
    assert check("--quick", "--row", "ARANGE", "-o", str(output)) == 2
    assert len(json.loads(output.read_text())["checks"]) == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--only", "nope"], "unknown patch"),
        (["--sanitize"], "needs an NVIDIA GPU"),
        (["-o", "."], "is a folder"),
        (["--row", "nope"], "no check here has 'nope'"),
        (["-m", "none.gguf"], "none.gguf"),
    ],
)
def test_bad_usage(args: list[str], message: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert check(*args) == 2
    assert message in capsys.readouterr().err
