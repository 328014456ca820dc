import csv
import io
import json
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread

from harness.cli.main import main
from harness.execute.conditions import Conditions
from harness.measure.monitor import Snapshot
from harness.measure.result import FORMAT, Check, Model, Result, Row, Run, Sample
from harness.report import plots, text

ODD_NAME = "=a|b *c* <i>$x^$\x1b[2J caf\udce9 模型.gguf"


def row(name, legacy, patched, **fields):
    samples = {
        arm: [Sample(0, [ns], memory) for ns in times]
        for arm, times, memory in (("legacy", legacy, 1000 << 20), ("patched", patched, 1005 << 20))
    }
    proof = {"kernels": {"legacy": {"fwht_cuda": 1}, "patched": {"fwht_rows": 1}}}
    return Row(name, "suite", "hash", 2, samples=samples, unproven={"legacy": [], "patched": []}, **proof, **fields)


@pytest.fixture
def result():
    """Invented samples."""
    return Result(
        FORMAT,
        Conditions("Some GPU", "580", {"series": "abc"}, None, {}),
        {"fwht": ["fwht_rows"]},
        runs=[Run("2026-01-01T00:00:00", Snapshot(), copy_bandwidth=2e12, launch_ns=900)],
        checks=[Check("ops", "patched", True, 12, "")],
        rows=[
            row("9b-folded tg128", [4e6, 4e6], [2e6, 2e6], model=Model("9b-folded", "tg128", True), bytes=2 * 10**9),
            row("9b tg128", [3e6, 3e6], [1.9e6, 1.9e6], model=Model("9b", "tg128", True)),
            row("matvec q2_0", [20e3, 20e3], [10e3, 10e3], bytes=16 * 10**6, torch_ns=30e3),
            row(ODD_NAME, [1e6, 1.1e6], [1e6, 1.2e6], model=Model(ODD_NAME, "tg128", False)),
        ],
    )


def report(capsys, *args):
    with pytest.raises(SystemExit) as ending:
        main(["report", *map(str, args)])
    return ending.value.code, *capsys.readouterr()


def test_the_table_sets_times_beside_their_limits(result):
    lines = [" ".join(line.split()) for line in text.terminal(result).splitlines()]
    assert "9b-folded tg128 250.0 500.0 2.000x 2.000 to 2.000 faster 25% to 50% 1,005 MiB, 1.005x fwht" in lines
    assert "matvec q2_0 20.00 10.00 2.000x 2.000 to 2.000 faster 40% to 80% 8.00 30.00 fwht" in lines
    assert "9b tg128 0.750x 0.750 to 0.750 0.950x 0.950 to 0.950" in lines
    assert "Random weights: 9b-folded, 9b." in lines
    assert any(line.startswith("Some rows are too noisy") for line in lines)


def test_a_patch_that_no_row_launched_is_named(result):
    result.flipped["gdn"] = ["gdn_step_conv"]
    assert "No row was seen to launch a kernel of: gdn." in text.terminal(result)


def test_a_cpu_run_has_no_verdict_and_no_regression(result):
    result.conditions.gpu = None
    result.rows = [row("slow", [1e3, 1e3], [2e3, 2e3])]
    printed = text.terminal(result)
    assert "No CUDA patch was exercised" in printed
    assert "slower" not in printed
    assert "FAILED" not in printed


def test_the_standard_deviation_of_long_samples_does_not_wrap(result):
    result.rows = [row("long", [12140144300, 12308847400, 12225136900, 12154929400, 11909783400], [1, 1])]
    legacy, _ = csv.DictReader(io.StringIO(text.comma_separated(result)))
    assert float(legacy["stdev_ns"]) == pytest.approx(148_894_758, abs=1)


def test_a_users_name_stays_text(result):
    assert "\x1b" not in text.terminal(result)
    assert r"=a\|b \*c\* \<i\>\$x^\$\\x1b\[2J caf\\udce9 模型.gguf" in text.markdown(result)
    assert "| matvec q2_0 " in text.markdown(result)
    assert (
        list(csv.DictReader(io.StringIO(text.comma_separated(result))))[-1]["row"]
        == r"'=a|b *c* <i>$x^$\x1b[2J caf\udce9 模型.gguf"
    )


@pytest.mark.filterwarnings("error")
def test_a_saved_result_gives_the_same_report_and_its_plots(result, tmp_path, capsys):
    path = tmp_path / "é result.json"
    result.save(path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    status, out, _ = report(capsys, path, "--format", "markdown", "--plots", tmp_path / "my plots")
    assert (status, out) == (0, text.markdown(result))
    assert all(imread(tmp_path / "my plots" / name).std() > 0 for name in ("ratio.png", "bandwidth.png"))
    assert r"caf\udce9 \u6a21" in "".join(ElementTree.parse(tmp_path / "my plots" / "decode.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved[: len(saved) // 2], "damaged"),
        (lambda saved: "[]", "no format version"),
        (lambda saved: json.dumps({"format": FORMAT + 1}), "Update ggml-kernels"),
        (lambda saved: saved.replace('"conditions"', '"setup"'), "damaged"),
        (lambda saved: saved.replace("4000000.0", '"fast"'), "wrong value type"),
        (lambda saved: saved.replace("4000000.0", "NaN"), "not a finite number"),
        (lambda saved: saved.replace("4000000.0", "1e300"), "plausible range"),
        (lambda saved: "[" * 100_000, "nested too deeply"),
        (lambda saved: saved.replace("4000000.0", "0"), "not a positive number"),
        (lambda saved: saved.replace('"run": 0', '"run": 7'), "belongs to no run"),
    ],
)
def test_a_damaged_or_newer_file_gets_one_message(result, tmp_path, capsys, damage, message):
    path = tmp_path / "result.json"
    result.save(path)
    path.write_text(damage(path.read_text()))
    status, out, err = report(capsys, path)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_model_is_refused_without_being_read(tmp_path, capsys):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.truncate(3 << 30)
    status, _, err = report(capsys, tmp_path / "model.gguf")
    assert (status, "limit of 64 MiB" in err) == (2, True)


def test_a_plot_of_many_rows_fits_a_screen(result, tmp_path):
    result.rows += [row(f"op {n}", [2e3, 2e3], [1e3 + n, 1e3], bytes=10**6) for n in range(300)]
    assert all(imread(path).shape[0] <= 1000 for path in plots.write(result, tmp_path) if path.suffix == ".png")
