import pytest

from harness import paths
from harness.errors import UserError
from harness.pr import branch, fixes, lint, rules
from harness.pr.sections import Status
from harness.source import commits, series

REGRESSION = "Fails before, passes after"
DIVIDE = ("src/half.c", "n >> 1", "n / 2")
NO_ABORT = ("src/half.c", "    if (n > 99) abort();\n", "")


def case(n, expected):
    return ("tests/ops.c", "    // more cases", f'    test("n={n}", {n}, {expected});\n    // more cases')


def test_the_test_is_run_before_and_after_each_version_of_a_fix(pr, add_fix, project):
    series_head = project.git("rev-parse", "HEAD")
    add_fix(DIVIDE, case(-3, -1), params="n=-3")
    made = pr("odd")
    assert (made.status, made.of(REGRESSION), made.of("Sanitizers")) == (0, "passed", "missing")
    assert "| HALF n=-3 | 1 of 1 cases fail, first HALF(n=-3): ERR = 1 | 1 cases pass |" in made.page()
    assert "| HALF | branch | passed | 2 |" in made.page()
    assert "Measured on the CPU" in made.page()
    assert project.git("rev-parse", "HEAD") == series_head

    add_fix(NO_ABORT, case(100, 50))
    aborted = pr("fixes/odd")
    assert (aborted.status, aborted.of(REGRESSION)) == (0, "passed")
    assert "was killed (Aborted)" in aborted.page()

    for edits, params, summary in [
        ((DIVIDE, case(6, 3)), "n=6", "does not fail without the fix"),
        ((NO_ABORT, case(-3, -1)), "n=-3", "does not pass with the fix"),
        ((DIVIDE, case(-3, -1)), "misspelt", "does not pass with the fix"),
    ]:
        add_fix(*edits, params=params)
        made = pr("odd")
        assert (made.status, made.of(REGRESSION)) == (1, "FAILED")
        assert summary in made.out


def test_without_a_gpu_the_evidence_for_a_cuda_fix_is_missing(pr, add_fix):
    add_fix(("ggml/src/ggml-cuda/half.cu", "int", "long"), case(-3, -1))
    made = pr("odd")
    assert (made.status, made.of(REGRESSION), made.of("test-backend-ops")) == (0, "missing", "missing")
    assert "passed" not in made.page()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("fixes.toml", "tests =", "test =", "docs/upstream.md describes the format"),
        ("fixes.toml", '"odd"', '"../odd"', "may hold only lower-case letters"),
        ("fixes.toml", '{ op = "HALF", params = "n=" }', "", "names no tests"),
        ("fixes.toml", '"odd"', '"even"', "unknown patch 'odd'. The series has: base, one, two. The fixes are: even."),
        ("odd.patch", "-    return n >> 1", "-    return n >> 2", "does not apply to the pin"),
    ],
)
def test_a_broken_fix_gets_one_message(pr, add_fix, project, file, old, new, message):
    add_fix(DIVIDE, case(-3, -1))
    project.edit(project.root / "patches/fixes" / file, old, new)
    refused = pr("odd")
    assert (refused.status, refused.out, refused.folder.exists()) == (2, "", False)
    assert message in refused.err


def test_a_test_alone_is_no_fix(pr, add_fix):
    add_fix(case(-3, -1))
    assert "holds no fix" in pr("odd").err


def test_the_real_fixes_apply_to_the_pin_and_keep_the_rules():
    patches = series.load()
    known = fixes.load(patches)
    assert set(known) == {path.stem for path in patches.root.glob("patches/fixes/*.patch")}
    for fix in known.values():
        with paths.cache_lock():
            made = branch.of_fix(patches, fix)
        tests = commits.changed_files(made.checkout, made.pin, made.parent)
        assert tests and all(path.startswith("tests/") for path in tests)
        assert [
            rule for rule in rules.check(made, since=made.pin, has_cases=False) if rule.status is Status.FAILED
        ] == []


def test_lint_names_the_fixes_when_one_is_unknown(add_fix):
    add_fix(DIVIDE, case(-3, -1))
    with pytest.raises(UserError, match=r"no fix named 'even'\. Its fixes are: odd"):
        lint.compile_fixes(["90"], "even")
