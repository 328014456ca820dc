"""`harness pr` for a patch of the miniature series, with invented results."""

import json
import re
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from harness.build import builds, gpu
from harness.check.pool import CheckResult
from harness.check.result import CheckFile
from harness.execute.conditions import Conditions
from harness.execute.trace import Launch
from harness.measure import profile
from harness.measure.model_source import ModelFile, ModelSource
from harness.measure.monitor import Snapshot
from harness.measure.result import FORMAT, Check, Result, Row, Run, Sample

EVIDENCE = ["test-backend-ops", "Sanitizers", "Models with random weights", "Speed", "Base build"]
CHECKS = ["ops TWO", "memcheck two", "racecheck two", "sanitized kernels two", "logits tiny", "numpy graphs"]


@pytest.fixture
def measured(project):
    """An A/B and a check of the patch `two`, as the series is now."""
    build = {"upstream": project.series().pin.commit, "tree": project.git("rev-parse", "HEAD"), "cuda": "13.0"}
    conditions = Conditions("Some GPU", "580", build, "two", {})
    times = {"stock": 6000, "all legacy": 6000, "legacy": 4000, "patched": 2000}
    samples = {arm: [Sample(0, [ns]), Sample(0, [ns])] for arm, ns in times.items()}
    proof = {"kernels": {"patched": {"two_rows": 1}}, "unproven": {arm: [] for arm in times}}
    runs, checks = [Run("2026-01-01", Snapshot())], [Check("ops TWO", "patched", True, 12, "")]
    rows = [Row("two 4096", "ops", "hash", 2, samples=samples, **proof)]
    return (
        Result(FORMAT, conditions, {"two": ["two_rows"]}, runs=runs, checks=checks, rows=rows),
        CheckFile("check", 1, conditions, True, 1.0, 9.0, [CheckResult(n, "patched", True, 12, "") for n in CHECKS]),
    )


@pytest.fixture
def saved(tmp_path):
    def save(*files):
        for number, file in enumerate(files):
            (tmp_path / f"{number}.json").write_text(json.dumps(asdict(file)))
        return [tmp_path / f"{number}.json" for number in range(len(files))]

    return save


def test_the_checklists_commands_give_the_patch_and_its_dependency_in_a_clone(pr, project, tmp_path):
    made = pr("two")
    assert [made.of(item) for item in [*EVIDENCE, "Profile"]] == ["missing"] * 6
    assert "AI usage disclosure" in made.page("checklist.md")
    clone = tmp_path / "clone"
    project.git("clone", "-q", project.upstream, clone)
    commands = re.search("```sh\n(.*)git commit\n```", (made.folder / "checklist.md").read_text(), re.S)[1]
    subprocess.run(["sh", "-ec", commands], cwd=clone, check=True, capture_output=True)
    assert project.git("rev-parse", "HEAD", cwd=clone) == project.series().pin.commit
    assert project.git("diff", "--cached", "--name-only", cwd=clone).split() == [
        "src/core.c",
        "src/shared.h",
        "src/two.c",
    ]
    project.git("apply", "--reverse", "--index", made.folder / "branch.diff", cwd=clone)
    assert project.git("status", "--porcelain", cwd=clone) == ""
    messages = project.git("log", "--format=%B", "HEAD..FETCH_HEAD", cwd=clone)
    assert messages.count("PLACEHOLDER") == 2
    assert "Why two exists" not in messages + made.page() + made.page("checklist.md")


def test_results_fill_the_pack(pr, measured, saved):
    made = pr("two", *saved(*measured))
    assert (made.status, [made.of(item) for item in EVIDENCE]) == (0, ["passed"] * 5)
    row = "| two 4096 | 6.00 | 6.00 | 4.00 | 2.00 | 2.000x | 2.000 to 2.000 | faster | 1.000x | 1.000 to 1.000 |"
    for expected in (row, "Some GPU, driver 580", "cuda 13.0", "| ops TWO | patched | passed | 12 |"):
        assert expected in made.page()
    assert len(list(made.folder.glob("result-*.json"))) == 2


def fail(check, name):
    check.checks[:] = [replace(c, passed=c.name != name) for c in check.checks]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda ab, check: setattr(ab.conditions, "gpu", None), dict.fromkeys(EVIDENCE, "missing")),
        (lambda ab, check: check.checks.pop(2), {"Sanitizers": "missing"}),
        (lambda ab, check: (check.checks.pop(0), ab.checks.pop()), {"test-backend-ops": "FAILED", "Speed": "missing"}),
        (lambda ab, check: check.checks.pop(4), {"Models with random weights": "missing"}),
        (lambda ab, check: ab.checks.clear(), {"Speed": "missing"}),
        (lambda ab, check: ab.rows[0].kernels.clear(), {"Speed": "missing"}),
        (lambda ab, check: ab.rows[0].samples.pop("stock"), {"Base build": "missing"}),
        (lambda ab, check: ab.rows[0].samples.update(legacy=[Sample(0, [999])] * 2), {"Speed": "FAILED"}),
        (lambda ab, check: fail(check, "memcheck two"), {"Sanitizers": "FAILED"}),
        (lambda ab, check: fail(check, "numpy graphs"), {"Other checks": "FAILED"}),
    ],
)
def test_what_is_missing_or_failed_never_passes(pr, measured, saved, change, expected):
    change(*measured)
    made = pr("two", *saved(*measured))
    expected = dict.fromkeys(EVIDENCE, "passed") | expected
    assert {item: made.of(item) for item in expected} == expected
    assert made.status == int("FAILED" in expected.values())


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ggml_kernels/c/two.c", "2", "22", "another version of two."),
        ("patches/two.patch", "hook_two", "hook_2", "another version of two."),
        ("ggml_kernels/c/shared.h", "1", "11", "another version of base, on which two depends."),
    ],
)
def test_results_of_another_version_are_refused(pr, project, measured, saved, file, old, new, message):
    project.edit(project.root / file, old, new)
    for path in saved(*measured):
        refused = pr("two", path)
        assert (refused.status, refused.out, refused.folder.exists()) == (2, "", False)
        assert message in refused.err


def test_a_new_message_or_a_change_to_another_patch_keeps_results_valid(pr, project, measured, saved):
    project.edit(project.root / "patches/two.patch", "Why two", "Why it")
    project.edit(project.root / "patches/one.patch", "+int hook_one;", "+int hook_one;\n+int more;")
    project.edit(project.root / "patches/one.patch", "+8,7", "+8,8")
    made = pr("two", *saved(*measured))
    assert (made.status, made.of("Speed")) == (0, "passed")
    assert "the rest of the series was not" in made.page()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda setup: setup.build.update(tree="1" * 40), "never applied here"),
        (lambda setup: setup.build.update(tree="HEAD"), "never applied here"),
        (lambda setup: setup.build.update(upstream="1" * 40), "another commit of llama.cpp"),
        (lambda setup: setattr(setup, "only", "one"), "one, not two"),
    ],
)
def test_results_of_something_else_are_refused(pr, measured, saved, change, message):
    change(measured[0].conditions)
    for path in saved(*measured):
        refused = pr("two", path)
        assert refused.status == 2
        assert message in refused.err


def test_neither_a_users_commit_on_the_branch_nor_a_pack_is_replaced(pr, project):
    first, checkout = pr("two"), project.home / "trees/pr/llama.cpp"
    assert "exists. Name a new folder" in pr("two", "-o", first.folder).err
    project.git("switch", "-q", "pr/two", cwd=checkout)
    project.git("commit", "-q", "--amend", "-m", "my words", cwd=checkout)
    assert "has commits of your own" in pr("two").err
    project.git("branch", "--move", "pr/two", "mine", cwd=checkout)
    assert pr("two").status == 0
    assert project.git("log", "-1", "--format=%s", "mine", cwd=checkout) == "my words"


@pytest.mark.parametrize(("patched_kernel", "status"), [("two_rows", "passed"), ("old_rows", "missing")])
def test_on_a_gpu_both_arms_are_profiled(pr, monkeypatch, patched_kernel, status):
    def steps(programs, model, dependent_launch):
        kernel, ns = ("old_rows", 9000) if programs.arm.toggles == {"TWO_LEGACY": "1"} else (patched_kernel, 3000)
        return [[Launch(kernel, 0, ns, (1, 1, 1), 32, 0)]]

    monkeypatch.setattr(gpu, "detect", lambda: gpu.Gpu("Scripted GPU", "90", "580", 80 << 30))
    monkeypatch.setattr(builds, "ensure", lambda: builds.Build(Path(), True, {}))
    monkeypatch.setattr(
        ModelSource, "fetch", lambda source: ModelFile(Path(), True, "llama", frozenset(), 0, None, None)
    )
    monkeypatch.setattr(profile, "decode_steps", steps)
    made = pr("two")
    assert made.of("Profile") == status
    if status == "passed":
        assert re.search(r"### Before: .* 9\.0 us.*old_rows.*### After: .* 3\.0 us.*two_rows", made.page(), re.S)
