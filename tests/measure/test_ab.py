"""The A/B on a scripted GPU: it must be able to fail."""

import os
from dataclasses import replace

import pytest

from harness.check import result as checks
from harness.check.runner import CheckResult
from harness.errors import CheckFailed
from harness.execute import arms
from harness.execute.conditions import Conditions
from harness.measure import limits, monitor
from harness.report.analysis import findings
from harness.source import series

GAINS = {"fwht": 1.1, "matvec": 1.5, "prep": 1.2}
ALL_OFF = "fwht+matvec+prep"


def verdicts(rig, name="run.json"):
    return {row.verdict() for row in findings(rig.result(name))}


def counts(rig, name="run.json"):
    return {arm: len(samples) for arm, samples in rig.result(name).rows[0].samples.items()}


def test_identical_arms_are_the_same_and_alternate(rig):
    assert rig.ab() == 0
    assert verdicts(rig) == {"same"}
    assert rig.calls() == [ALL_OFF, "none", "none", ALL_OFF] * 2


def test_a_gain_is_reported_without_the_first_repetition(rig):
    rig.script(gains=GAINS)
    assert rig.ab() == 0
    row = findings(rig.result())[0]
    assert row.verdict() == "faster"
    assert row.speedup().ratio == pytest.approx(1.98, rel=0.003)
    assert row.rate("legacy") == pytest.approx(250, rel=0.003)
    assert row.bandwidth_share("legacy") == pytest.approx(0.25, rel=0.003)
    assert "Random weights: tiny-folded" in rig.out


def test_a_regression_fails(rig):
    rig.script(gains={"matvec": 0.9})
    assert rig.ab() == 1
    assert verdicts(rig) == {"slower"}
    assert "a regression" in rig.out


def test_a_wrong_kernel_fails_before_anything_is_timed(rig):
    rig.checks.append(CheckResult("MUL_MAT_HADAMARD", "patched", False, 40, "NMSE 0.5"))
    assert rig.ab() == 1
    assert rig.calls() == []
    assert "MUL_MAT_HADAMARD failed in the patched arm: NMSE 0.5" in rig.out


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"always": ["matvec"]}, "matvec_rows ran in the legacy arm"),
        ({"never": ["matvec"]}, "matvec_rows did not run in the patched arm"),
    ],
)
def test_a_toggle_that_does_nothing_fails(rig, fault, reason):
    rig.script(gains=GAINS, **fault)
    assert rig.ab("--rows", "tg", "--samples", "2") == 1
    assert verdicts(rig) == {"unproven"}
    assert reason in rig.out


def test_long_contexts_are_traced_one_at_a_time(rig, bench, monkeypatch):
    suite = '[[model]]\nmodels = ["tiny"]\ntests = ["tg8"]\ncontexts = [{ depth = 131072 }]\n'
    (bench / "deep.toml").write_text(f"samples = 2\n{suite}")
    idle = replace(monitor.snapshot(), free_memory=80 << 30, exclusive=False)
    monkeypatch.setattr(monitor, "snapshot", lambda: idle)
    rig.script(room_for_one_cache=True)
    rig.ab("--suite", "deep")
    assert rig.result().rows[0].unproven == {"legacy": [], "patched": []}


def test_a_suite_chooses_the_repetitions(rig, bench):
    (bench / "often.toml").write_text('samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["pp4"]\nrepetitions = 6\n')
    assert rig.ab("--suite", "often") == 0
    assert [len(sample.ns) for sample in rig.result().rows[0].samples["legacy"]] == [5, 5]


@pytest.mark.parametrize(
    ("change", "passed", "status"),
    [({}, True, 0), ({}, False, 1), ({"build": {"series": "old"}}, True, 2), ({"only": "fwht"}, True, 2)],
)
def test_the_checks_of_the_same_build_need_not_run_again(rig, change, passed, status):
    conditions = replace(Conditions("Scripted GPU", "580", rig.info, None, arms.inherited_variables()), **change)
    earlier = [CheckResult("earlier", "patched", passed, 3, "")]
    checks.CheckFile(checks.KIND, checks.FORMAT, conditions, True, 1.0, 1.0, earlier).save(rig.folder / "check.json")
    assert rig.ab("--checks", "check.json", "--only", "matvec", "--samples", "2") == status
    assert bool(rig.calls()) == (status == 0)
    assert status == 2 or [check.name for check in rig.result().checks] == ["earlier"]


def test_the_callers_toggles_do_not_reach_an_arm(rig, monkeypatch):
    monkeypatch.setenv("GGML_CUDA_MATVEC_LEGACY", "1")
    assert rig.ab("--only", "fwht", "--samples", "2") == 0
    assert set(rig.calls()) == {"fwht", "none"}
    assert list(rig.result().flipped) == ["fwht", "prep"]


def test_several_patches_flip_together_in_whatever_order_they_are_named(rig):
    assert rig.ab("--only", "prep", "--only", "matvec", "--samples", "2") == 0
    assert rig.ab("--only", "matvec", "--only", "prep", "--samples", "3", "--resume") == 0
    assert set(rig.calls()) == {"matvec+prep", "none"}
    assert rig.result().conditions.only == "matvec,prep"
    assert rig.ab("--only", "matvec", "--resume") == 2


def test_a_silent_fallback_to_the_cpu_fails(rig):
    rig.script(backends="CPU")
    assert rig.ab() == 1
    assert "ran on CPU, not on CUDA" in rig.out


def test_limits_that_cannot_be_measured_fail_the_run_but_not_its_rows(rig, monkeypatch):
    def crash(programs):
        raise CheckFailed("out of memory")

    monkeypatch.setattr(limits, "measure", crash)
    assert rig.ab("--samples", "2") == 1
    assert "the limits could not be measured: out of memory" in rig.out
    assert verdicts(rig) == {"same"}


def test_shares_give_each_patch_its_own_step(rig):
    rig.script(gains=GAINS)
    assert rig.ab("--shares") == 0
    decode, prompt = findings(rig.result())
    assert decode.speedup("up to fwht").ratio == pytest.approx(1.1, rel=0.003)
    assert decode.verdict("up to fwht") == "faster"
    assert set(prompt.row.samples) == {"legacy", "patched"}
    shares = [line.split()[-1] for line in rig.out.split("one after the other\n")[1].splitlines()[2:5]]
    assert shares == ["14%", "59%", "27%"]


@pytest.mark.parametrize("only", [(), ("--only", "matvec")])
@pytest.mark.parametrize(("ns", "status"), [(4e6, 0), (4.4e6, 1), (3.6e6, 1)])
def test_the_stock_build_must_land_on_the_pins_paths(rig, only, ns, status):
    rig.script(gains=GAINS)
    rig.script("stock", ns=ns)
    assert rig.ab("--base", "--samples", "2", "--rows", "tg", *only) == status
    assert ("the stock build runs at" in rig.out) == bool(status)


def test_a_crash_keeps_the_samples_and_a_resumed_run_adds_the_rest(rig):
    rig.script(crash_at=4)
    assert rig.ab() == 1
    assert rig.out.count("illegal memory access") == rig.err.count("illegal memory access") == 1
    assert counts(rig) == {"legacy": 1, "patched": 2}
    assert rig.ab("--resume") == 0
    assert counts(rig) == {"legacy": 4, "patched": 4}
    assert len(rig.calls()) == 9


@pytest.mark.parametrize(("interrupt", "status", "message"), [(False, 1, "still running"), (True, 130, "To go on")])
def test_a_hang_or_ctrl_c_leaves_no_child_and_keeps_the_samples(rig, interrupt, status, message):
    rig.script(hang_at=3, interrupt=interrupt)
    assert rig.ab("--timeout", "4") == status
    assert message in rig.err
    assert counts(rig) == {"legacy": 1, "patched": 1}
    with pytest.raises(ProcessLookupError):
        os.kill(int((rig.folder / "patched" / "hanging.pid").read_text()), 0)
    assert rig.follow("To go on: " if interrupt else "To add what it lacks: ") == 0
    assert counts(rig) == {"legacy": 4, "patched": 4}


def test_a_split_run_goes_on_in_the_newest_result(rig):
    assert rig.harness("ab", "--legacy", "--rows", "tg", "--samples", "2", "--unchecked") == 0
    (path,) = (rig.folder / "results").iterdir()
    assert verdicts(rig, path) == {"unchecked"}
    assert rig.harness("ab", "--legacy", "--resume") == 0
    assert [row.name for row in rig.result(path).rows] == ["tiny-folded tg8", "tiny-folded pp8"]
    assert verdicts(rig, path) == {"same"}


def test_runs_of_one_build_merge_and_others_do_not(rig):
    for name in ("a.json", "b.json"):
        assert rig.ab("--samples", "2", output=name) == 0
    assert rig.harness("report", "a.json", "b.json", "--merge", "both.json") == 0
    assert [sample.run for sample in rig.result("both.json").rows[0].samples["legacy"]] == [0, 0, 1, 1]
    assert rig.harness("report", "both.json", "a.json") == 2
    assert "count twice" in rig.err

    before = (rig.folder / "a.json").read_bytes()
    rig.info = {"series": "edited"}
    assert rig.ab("--resume", output="a.json") == 2
    assert "series is abc and edited" in rig.err
    assert rig.ab(output="a.json") == 2
    assert (rig.folder / "a.json").read_bytes() == before


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--suite", "nope"], "unknown suite 'nope'"),
        (["--only", "nope"], "unknown patch 'nope'"),
        (["--only", "fwht", "--only", "base"], "no toggle"),
        (["--only", "fwht", "--shares"], "Pass one of them"),
        (["--rows", "("], "not a regular expression"),
        (["--rows", "nothing"], "no row is selected"),
        (["-m", "absent.gguf"], "no model file"),
        (["-m", "patched/behaviour.json"], "not a GGUF file"),
        (["-m", "99b"], "unknown model shape"),
        (["--resume"], "cannot read run.json"),
        (["--timeout", "nan"], "not a number"),
        (["--rows", "tg", "--rows", "pp"], "--rows takes one value"),
    ],
)
def test_bad_input_is_refused_before_any_work(rig, args, message):
    assert rig.ab(*args) == 2
    assert message in rig.err
    assert not (rig.folder / "run.json").exists()


def test_a_profile_counts_launches_a_token_without_dependent_launch(rig):
    assert rig.harness("profile", "--timeline") == 0
    assert "legacy: 2 launches and 2.0 us of GPU time a token" in rig.out
    assert "patched: 4 launches and 4.0 us of GPU time a token" in rig.out
    assert "Declined by the patches:\n  MUL_MAT of f16[8,8]: a reason\n\n" in rig.out
    timeline = [line.split() for line in rig.out.split("dependent launch on")[1].splitlines()[3:]]
    assert timeline[1] == ["2.00", "3.00", "2.00", "8x1x1", "of", "128", "matvec_rows<42>"]


def test_only_a_doubtful_row_is_sampled_again_and_a_stall_is_left_out(rig):
    rig.script(stalls={"2": 1.9})
    assert rig.ab("--samples", "3", "--rows", "tg") == 0
    assert counts(rig) == {"legacy": 5, "patched": 5}
    assert verdicts(rig) == {"same"}
    assert "Samples left out as outliers: 1" in rig.out
    assert rig.ab("--samples", "3", "--resume") == 0
    assert [len(row.samples["patched"]) for row in rig.result().rows] == [5, 3]


def test_a_row_that_stays_noisy_ends_at_the_limit_with_a_command_that_adds_samples(rig):
    rig.script(stalls={str(call): 1 + 0.03 * (call // 2 % 3) for call in range(1, 9)})
    assert rig.ab("--samples", "2", "--max-samples", "3", "--rows", "tg", "--only", "matvec") == 0
    assert (counts(rig)["patched"], verdicts(rig)) == (3, {"too noisy"})
    assert rig.follow("To add samples: ") == 0
    assert counts(rig)["patched"] >= 6
    assert len(rig.result().rows) == 1


def test_the_command_that_adds_the_checks_works_as_printed(rig):
    rig.script("stock")
    assert rig.ab("--unchecked", "--base", "--only", "prep", "--rows", "tg8$", output="my é.json") == 0
    assert rig.harness("report", "my é.json") == 0
    assert rig.follow("To add what it lacks: ") == 0
    assert verdicts(rig, "my é.json") == {"same"}


def test_a_change_adds_the_suites_of_the_patches_that_it_touches(rig, bench, patches, monkeypatch):
    for name, test in (("own", "tg2"), ("dependent", "tg3"), ("other", "tg4"), ("edited", "tg5")):
        (bench / f"{name}.toml").write_text(f'samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["{test}"]\n')
    base, fwht, matvec, prep = patches.patches
    named = zip((fwht, prep, matvec), ("own", "dependent", "other"), strict=True)
    chosen = replace(patches, patches=(base, *(replace(patch, suites=(name,)) for patch, name in named)))
    monkeypatch.setattr(series, "load", lambda: chosen)
    (rig.folder / "changed").write_bytes(b"\xef\xbb\xbfpatches/fwht.patch\r\nREADME.md\r\nbench/edited.toml\r\n")
    assert rig.ab("--changed", "changed", "--samples", "2") == 0
    assert {row.suite for row in rig.result().rows} == {"decode", "own", "dependent", "edited"}


def test_each_model_is_timed_and_described_and_none_passes_for_another(rig, handmade):
    models = [handmade(rig.folder / folder / "m.gguf", seed=seed) for seed, folder in enumerate("ab")]
    assert rig.ab("-m", "a/m.gguf", "-m", "b/m.gguf", "--rows", "tg", "--samples", "2") == 0
    assert [row.name for row in rig.result().rows] == ["a/m.gguf tg8", "b/m.gguf tg8"]
    assert "b/m.gguf: llama, F16, SHA-256" in rig.out
    assert rig.harness("report", "run.json", "--format", "csv") == 0
    assert "llama,F16,Scripted GPU,580,series abc" in rig.out

    handmade(models[0], seed=2)
    assert rig.ab("-m", "a/m.gguf", "-m", "b/m.gguf", "--resume") == 2
    assert "another definition or model file" in rig.err
