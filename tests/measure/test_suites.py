from pathlib import Path

import pytest

from harness.build.builds import Build
from harness.errors import UserError
from harness.measure import plan, proof, suites
from harness.measure.model_source import ModelSource
from harness.models import shapes
from harness.source import series

OP = 'samples = 2\n[[op]]\nname = "é {rows}"\ngraph = "matvec"\ncases = [{ rows = 8, n = 64 }]\n'


@pytest.mark.parametrize("name", suites.names())
def test_each_suite_agrees_with_the_series_and_the_shapes(name):
    rows, patches = suites.load(name).rows, series.load(drafts="all")
    assert rows
    for row in rows:
        proof.validate(row.name, row.expectation, patches)
        if isinstance(row, suites.ModelRow):
            assert shapes.get(row.model.name).spec == row.model.name


def test_each_patch_has_a_row_for_its_kernels_in_its_suites():
    for patch in series.load(drafts="all").patches:
        rows = [row for name in patch.suites for row in suites.load(name).rows]
        assert any(patch.name in row.expectation.expects for row in rows) == bool(patch.kernels), patch.name


def test_lists_in_a_case_are_crossed(bench):
    (bench / "mine.toml").write_text(OP.replace("{rows}", "{rows}x{n}").replace("8, n = 64", "[8, 9], n = [64, 128]"))
    assert [row.name for row in suites.load("mine").rows] == ["é 8x64", "é 8x128", "é 9x64", "é 9x128"]


def test_a_suite_with_a_bom_and_crlf_loads(bench):
    (bench / "mine.toml").write_text(OP, encoding="utf-8-sig", newline="\r\n")
    (row,) = suites.load("mine").rows
    assert row.name == "é 8"
    assert [(leaf.type, leaf.shape) for leaf in row.case.graph.inputs] == [("q2_0", [64, 8]), ("f32", [64, 1])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("samples = ", "mine.toml"),
        ("samples = 1", "at least 2"),
        (OP.replace("rows = 8", "rows = 18446744073709551620"), "past the limit"),
        (OP.replace("{rows}", "{rows.x}"), "only parameters in its braces"),
        (OP.replace("n = 64", ", ".join(f"{key} = {list(range(1, 101))}" for key in "nabc")), "limit of 10,000 rows"),
        pytest.param("samples = " + "[" * 100_000, "nested too deeply", id="nested"),
        (OP + "expect = {}", "expect"),
        (OP.replace(", n = 64", ""), "the size 'n'"),
        (OP.replace("64", "[]"), "empty list"),
        (OP.replace("{rows}", "{width}"), "width"),
        (OP.replace("matvec", "absent"), "absent.toml"),
        (OP.replace("}]", "}, { rows = 8, n = 128 }]"), "same name"),
        (OP + 'expects = { matvec = ["matvec_3bit"] }', "expects 'matvec_3bit'"),
        (OP + 'torch = ["topk", "x", "k"]', "passes 'k'"),
        ('samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["tg8"]\nrepetitions = 1', "first repetition"),
        ('samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["pp8191"]\nrepetitions = 1', "first repetition"),
        (OP + "torch = [1]", "name of a function"),
        ('samples = 2\n[[serve]]\nmodels = ["tiny"]\nslots = [0]\ntokens = 8', "at least one slot"),
        ('samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["pp8x2"]', "not of the form"),
        ('samples = 2\n[[model]]\nmodels = ["tiny"]\ntests = ["tg8x2"]\ncontexts = [{ depth = 8 }]', "one sequence"),
    ],
)
def test_a_bad_suite_is_named_with_its_fault(bench, patches, text, message):
    (bench / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        plan.jobs(plan.Selection(["mine"]), patches)


def test_rows_share_a_process_where_they_can():
    jobs = plan.jobs(plan.Selection(["decode", "batch", "decode"], rows="9b-folded"), series.load())
    assert [[row.test.name for row in job.rows] for job in jobs] == [
        ["tg128", "pp512"],
        ["tg64x2"],
        ["tg64x4"],
        ["tg64x8"],
    ]


def test_each_context_has_a_process_and_a_lossy_row_says_so():
    jobs = plan.jobs(plan.Selection(["depth"], rows="32768"), series.load(drafts="all"))
    assert [[row.name for row in job.rows] for job in jobs] == [
        ["8b tg64 at 32768 f16"],
        ["8b tg64 at 32768 q8_0"],
        ["8b tg64 at 32768 unified q8_0"],
        ["8b tg64 at 32768 f16, lossy 1/8"],
        ["8b tg64 at 32768 q8_0, lossy 1/8"],
    ]


def test_shares_end_at_the_last_patch_that_names_the_suite():
    real, build = series.load(), Build(Path("bin"), True, {})
    jobs = plan.jobs(plan.Selection(["decode"]), real)
    steps = plan.line_up(build, None, real, jobs, only=[], shares=True).steps
    toggled = [patch for patch in real.patches if patch.toggle]
    last = [patch for patch in toggled if "decode" in patch.suites][-1]
    assert [arm.name for arm in steps] == [f"up to {patch.name}" for patch in toggled[: toggled.index(last)]]
    assert {last.name, "attn-cuda"} <= steps[-1].patches_off(real)


def test_a_users_model_takes_the_tests_of_the_default_suites(tmp_path):
    mine = ModelSource("mine.gguf", tmp_path / "mine.gguf")
    (job,) = plan.jobs(plan.Selection(models=[mine]), series.load())
    assert [(row.name, row.expectation.expects) for row in job.rows] == [
        ("mine.gguf tg128", {}),
        ("mine.gguf pp512", {}),
    ]
