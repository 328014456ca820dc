"""`harness report --against`, on invented samples."""

import json
from dataclasses import asdict, replace

import pytest

from harness.attention import result as evaluation
from harness.check.pool import CheckResult
from harness.check.result import CheckFile
from harness.cli.main import main
from harness.execute.conditions import Conditions
from harness.measure.monitor import Snapshot
from harness.measure.result import FORMAT, Check, Result, Row, Run, Sample

STEADY = [1000, 1001, 999, 1000]


def conditions():
    return Conditions("Some GPU", "580", {"tree": "a" * 40, "cuda": "13.0"}, None, {})


def samples(times, factor=1.0):
    return [Sample(0, [ns * factor]) for ns in times]


def timings():
    arms = {"legacy": samples(STEADY, 2), "patched": samples(STEADY)}
    return Result(
        FORMAT,
        conditions(),
        {},
        runs=[Run("2026-01-01T00:00:00", Snapshot())],
        checks=[Check("ops A", "patched", True, 12, ""), Check("ops B", "patched", True, 3, "")],
        rows=[Row(name, "ops", "hash", 4, samples=dict(arms), unproven={arm: [] for arm in arms}) for name in "xy"],
    )


def checks():
    results = [CheckResult("ops A", "patched", True, 12, ""), CheckResult("logits tiny", "patched", True, 9, "")]
    return CheckFile("check", 1, conditions(), True, 1.0, 2.5, results)


def trials(error, factor=1.0):
    return [evaluation.Trial(seed, error, ns * factor, 1 << 20) for seed, ns in enumerate(STEADY)]


def evaluations():
    problem = evaluation.Problem(evaluation.Shape(64, 8), 64, "f16", "normal")
    errors = {"good": 0.0095, "poor": 2.0}
    rows = [evaluation.Row(problem, name, name, trials=trials(error)) for name, error in errors.items()]
    return evaluation.Result(evaluation.KIND, evaluation.FORMAT, "2026-01-01", conditions(), False, 0.99, rows=rows)


@pytest.fixture
def gate(tmp_path, capsys):
    def run(candidate, baseline, *flags):
        for name, file in (("new é.json", candidate), ("old.json", baseline)):
            (tmp_path / name).write_text(json.dumps(asdict(file), indent=1), encoding="utf-8-sig", newline="\r\n")
        against = ["--against", str(tmp_path / "old.json")]
        with pytest.raises(SystemExit) as ending:
            main(["report", str(tmp_path / "new é.json"), *against, *flags])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", [timings, checks, evaluations])
def test_a_result_passes_against_itself(gate, kind):
    status, out, err = gate(kind(), kind(), "--format", "markdown")
    assert (status, err) == (0, "the gate passed\n")
    assert "- Baseline: tree aaaaaaaaaaaa" in out


@pytest.mark.parametrize(
    ("times", "status", "verdict"),
    [
        (samples(STEADY, 0.9), 0, "faster"),
        (samples(STEADY, 1.015), 0, "same"),
        (samples([980, 1020, 990, 1030]), 0, "too noisy"),
        (samples([800, 1500, 900, 1400]), 1, "too noisy"),
        (samples([1300, 1301, 2600, 1299]), 1, "slower"),
        (samples(STEADY, 1.03), 1, "slower"),
    ],
)
def test_a_row_fails_on_a_sure_loss_of_two_percent_or_a_possible_one_of_ten(gate, times, status, verdict):
    candidate = timings()
    candidate.rows[1].samples["patched"] = times
    found, out, _ = gate(candidate, timings())
    assert found == status
    assert next(line for line in out.splitlines() if line.startswith("y ")).endswith(verdict)


def test_slowing_both_arms_alike_is_a_regression(gate):
    candidate = timings()
    candidate.rows[0].samples = {"legacy": samples(STEADY, 4), "patched": samples(STEADY, 2)}
    assert gate(candidate, timings())[::2] == (
        1,
        "error: the gate failed: x: a regression: it runs at 0.500 of the baseline's speed\n",
    )


def test_a_small_loss_that_the_legacy_arm_shares_is_the_machines(gate):
    candidate = timings()
    candidate.rows[0].samples = {"legacy": samples(STEADY, 2 * 1.04), "patched": samples(STEADY, 1.04)}
    status, out, _ = gate(candidate, timings())
    assert (status, "drift" in out) == (0, True)


def fail_first_check(file):
    file.checks[0] = replace(file.checks[0], passed=False, detail="NaN")


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (timings, fail_first_check, "check ops A failed in the patched arm: NaN"),
        (timings, lambda r: r.checks.pop(), "check ops B ran in the baseline's patched arm"),
        (timings, lambda r: r.checks.clear(), "holds no checks"),
        (timings, lambda r: r.rows.pop(), "y: the baseline has this row"),
        (timings, lambda r: r.rows.clear(), "x: the baseline has this row"),
        (timings, lambda r: setattr(r.rows[0], "definition", "smaller"), "x: the result defines this row differently"),
        (timings, lambda r: r.rows[0].samples.update(patched=samples([900, 2000])), "x: the row lacks samples"),
        (timings, lambda r: r.rows[0].samples.clear(), "x: the row lacks samples"),
        (timings, lambda r: r.rows[0].unproven.update(patched=["no kernel ran"]), "x: no kernel ran"),
        (checks, fail_first_check, "check ops A failed"),
        (checks, lambda r: r.checks.pop(), "check logits tiny ran in the baseline's"),
        (checks, lambda r: setattr(r, "allowance", 3.0), "allowance rose from 1 to 3"),
        (evaluations, lambda r: setattr(r.rows[0], "trials", trials(0.02)), "fell from 0.9905 to 0.9800"),
        (evaluations, lambda r: setattr(r.rows[0], "trials", trials(0.0101)), "fell from 0.9905 to 0.9899"),
        (evaluations, lambda r: setattr(r.rows[0], "trials", trials(0.0095, 1.1)), "a regression"),
        (evaluations, lambda r: setattr(r.rows[1], "trials", trials(None)), "no longer finite"),
        (evaluations, lambda r: r.rows[0].trials.pop(), "that the result lacks"),
        (evaluations, lambda r: r.rows[0].trials.clear(), "that the result lacks"),
        (evaluations, lambda r: r.rows.pop(), "that the result lacks"),
    ],
)
def test_what_fails_the_gate(gate, kind, change, message):
    candidate = kind()
    change(candidate)
    status, out, err = gate(candidate, kind())
    assert status == 1
    assert message in out
    assert err.startswith("error: the gate failed: ")


def test_rounding_and_new_rows_pass(gate):
    candidate = evaluations()
    candidate.rows[0].trials = trials(0.0098)
    candidate.rows.append(replace(candidate.rows[0], setting="other"))
    status, out, _ = gate(candidate, evaluations())
    assert status == 0
    assert next(line for line in out.splitlines() if line.startswith("other, ")).endswith("new")


def test_another_driver_or_toolkit_is_named(gate):
    candidate = timings()
    candidate.conditions.build |= {"tree": "b" * 40, "cuda": "13.1"}
    status, out, _ = gate(candidate, timings())
    assert (status, out.count("The baseline differs")) == (0, 1)
    assert "differs in cuda: 13.0, not 13.1" in out


@pytest.mark.parametrize(
    ("baseline", "flags", "message"),
    [
        (replace(timings(), conditions=replace(conditions(), gpu="Other GPU")), [], "one model of GPU"),
        (replace(timings(), conditions=replace(conditions(), gpu=None)), [], "the baseline from a CPU"),
        (replace(timings(), rows=[]), [], "holds nothing to compare with"),
        (checks(), [], "the baseline from `harness check`"),
        (replace(checks(), format=2), [], "Update ggml-kernels"),
        (replace(checks(), allowance=float("nan")), [], "nan is not a finite number"),
        (replace(evaluations(), threshold=float("nan")), [], "nan is not a finite number"),
        (replace(checks(), checks="none"), [], "is damaged"),
        (replace(checks(), kind="other"), [], "is of the kind 'other'"),
        (timings(), ["--format", "csv"], "Leave out --format csv"),
    ],
)
def test_what_cannot_be_compared_is_refused(gate, baseline, flags, message):
    status, out, err = gate(timings(), baseline, *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_check_file_has_a_report_of_its_own(tmp_path, capsys):
    file = checks()
    fail_first_check(file)
    (tmp_path / "checks.json").write_text(json.dumps(asdict(file)))
    with pytest.raises(SystemExit, match="1"):
        main(["report", str(tmp_path / "checks.json")])
    assert "ops A patched FAILED 12 NaN" in " ".join(capsys.readouterr().out.split())
