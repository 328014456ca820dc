import pytest

from harness import paths

KERNEL = "ggml/src/ggml-cuda/half.cu"
TEST = ("tests/ops.c", "// more cases", "// more cases here")
NEW_OP = ("ggml/include/ggml.h", "};", "    GGML_OP_THIRD,\n};")
OP_DOCS = [("docs/ops.md", "|\n", "|\n| THIRD | \u2705 |\n"), ("docs/ops/CUDA.csv", '"\n', '"\n"THIRD"\n')]


def kernel(text):
    return (KERNEL, "int half;\n", f"int half;\n{text}")


@pytest.mark.parametrize(
    ("edits", "rule", "status", "quoted"),
    [
        ([kernel("// a \u2192 b\n"), TEST], "ASCII", "FAILED", f"{KERNEL}:2: // a \u2192 b"),
        ([kernel("int a; \nint b;\n\tint c;\n"), TEST], "Whitespace", "FAILED", f":2: int a;\n- {KERNEL}:4: int c;"),
        ([kernel("int a;"), TEST], "Whitespace", "FAILED", ":2: int a;"),
        ([kernel("int lane = threadIdx.x % 32;\n"), TEST], "Warp size", "to review", ":2: int lane"),
        ([kernel("int bytes = 32; // one warp\n"), TEST], "Warp size", "passed", ""),
        ([kernel("int a;\n"), NEW_OP, OP_DOCS[0], TEST], "docs/ops", "FAILED", ".csv lacks THIRD"),
        ([kernel("int a;\n"), NEW_OP, *OP_DOCS, TEST], "docs/ops", "passed", "THIRD"),
    ],
)
def test_each_rule(pr, add_fix, edits, rule, status, quoted):
    add_fix(*edits)
    made = pr("odd")
    assert (made.status, made.of(rule)) == (int(status == "FAILED"), status)
    assert quoted in made.page("checklist.md")


def test_a_patch_needs_cases(pr):
    assert (pr("one").of("Test cases"), pr("two").of("Test cases")) == ("FAILED", "to review")


def test_a_file_of_cases_that_nothing_includes_fails(pr, project):
    toml = project.root / "patches/series.toml"
    project.edit(toml, 'c = "src"', 'c = "src"\ntests = "tests/ours"')
    project.edit(toml, '["c/two.c"]', '["c/two.c", "tests/two.inc"]')
    paths.write_if_changed(project.root / "ggml_kernels/tests/two.inc", b"#error\n")
    made = pr("two")
    assert (made.status, made.of("Test cases")) == (1, "FAILED")
