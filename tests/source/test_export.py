import os
import subprocess

import pytest

from harness import paths
from harness.errors import UserError
from harness.source import export, series, tree

NO_DRIFT = export.Drift({}, [], [])


def fix_up(project, commit, file, old, new):
    project.edit(project.tree / file, old, new)
    project.git("commit", "-qa", "--fixup", commit)


def changed(project, before):
    return {path.name for path, content in project.files().items() if content != before.get(path)}


@pytest.mark.parametrize("only", [None, "one", "two"])
def test_apply_then_export_changes_no_byte_whichever_patches_are_applied(applied, only):
    before = applied.files()
    tree.apply(applied.series(), only=only)
    assert export.export(applied.series()) == NO_DRIFT
    assert applied.files() == before


def test_a_fixup_lands_in_its_own_patch_and_moves_no_other(applied):
    before = applied.files()
    fix_up(applied, "HEAD~1", "src/core.c", "int hook_one;\n", "int hook_one;\nint more;\n")
    content = applied.git("rev-parse", "HEAD^{tree}")
    export.export(applied.series())
    assert changed(applied, before) == {"one.patch"}
    assert "+int hook_one;\n+int more;\n" in (applied.root / "patches/one.patch").read_text()
    assert applied.git("rev-parse", "HEAD^{tree}") == content
    assert applied.git("rev-list", "--count", "HEAD") == "4"


def test_an_amended_message_and_file_come_back(applied):
    applied.edit(applied.tree / "src/two.c", "2", "22")
    applied.git("commit", "-qa", "--amend", "-m", "add deux", "-m", "Pourquoi.", "--trailer", "Patch:two")
    export.export(applied.series())
    assert (applied.root / "ggml_kernels/c/two.c").read_text() == "int two = 22;\n"
    assert (applied.root / "patches/two.patch").read_text().startswith("Subject: add deux\n\nPourquoi.\n\ndiff --git")


def test_a_hand_made_patch_is_brought_to_the_stable_form(applied):
    before = applied.files()
    applied.edit(applied.root / "patches/two.patch", "--- a/", "index 1234567..89abcde 100644\n--- a/")
    applied.edit(applied.root / "patches/two.patch", "@@ -28,6 +28,7", "@@ -29,6 +29,7")
    export.export(applied.series())
    assert applied.files() == before


def test_a_dry_run_reports_both_sides_and_writes_nothing(applied):
    fix_up(applied, "HEAD", "src/two.c", "2", "22")
    applied.edit(applied.root / "ggml_kernels/c/one.c", "SHARED;", "11;")
    before, head = applied.files(), applied.git("rev-parse", "HEAD")
    drift = export.export(applied.series(), dry_run=True)
    assert ([path.name for path in drift.to_write], [path.name for path in drift.unapplied]) == (["two.c"], ["one.c"])
    assert (applied.files(), applied.git("rev-parse", "HEAD")) == (before, head)


def test_edits_to_different_files_both_survive(applied):
    fix_up(applied, "HEAD", "src/two.c", "2", "22")
    applied.edit(applied.root / "ggml_kernels/c/one.c", "SHARED;", "11;")
    export.export(applied.series())
    for folder in (applied.root / "ggml_kernels/c", applied.tree / "src"):
        assert "11" in (folder / "one.c").read_text()
        assert "22" in (folder / "two.c").read_text()


@pytest.mark.parametrize(
    ("here", "there", "old"),
    [("ggml_kernels/c/two.c", "src/two.c", "two ="), ("patches/two.patch", "src/core.c", "hook_two")],
)
def test_it_refuses_when_both_sides_changed(applied, here, there, old):
    fix_up(applied, "HEAD", there, old, f"theirs_{old}")
    applied.edit(applied.root / here, old, f"ours_{old}")
    before = applied.files()
    with pytest.raises(UserError, match=f"{here} changed both here and in"):
        export.export(applied.series())
    assert applied.files() == before
    assert "theirs" in (applied.tree / there).read_text()


def test_a_new_patch_needs_a_name_and_an_entry(applied):
    (applied.tree / "src/three.c").write_text("int three;\n")
    applied.edit(applied.tree / "src/core.c", "int line_20;\n", "int line_20;\nint hook_three;\n")
    with pytest.raises(UserError, match="uncommitted edits"):
        export.export(applied.series())
    applied.git("add", ".")
    applied.git("commit", "-qm", "add three")
    with pytest.raises(UserError, match="belongs to no patch"):
        export.export(applied.series())
    applied.git("commit", "-q", "--amend", "--no-edit", "--trailer", "Patch:three")
    with pytest.raises(UserError, match="unknown patch 'three'"):
        export.export(applied.series())
    toml = applied.root / "patches/series.toml"
    toml.write_text(toml.read_text() + '[[patch]]\nname = "three"\nfiles = []\n')
    with pytest.raises(UserError, match=r"three\.c is new"):
        export.export(applied.series())
    applied.edit(toml, "[]", '["c/three.c"]')
    before = applied.files()
    export.export(applied.series())
    assert changed(applied, before) == {"three.c", "three.patch"}
    assert "@@ -18,6 +18,7 @@" in (applied.root / "patches/three.patch").read_text()


def test_a_file_is_removed_only_once_the_series_lets_go_of_it(applied):
    applied.git("rm", "-q", "src/two.c")
    applied.git("commit", "-q", "--fixup", "HEAD")
    with pytest.raises(UserError, match="no longer has"):
        export.export(applied.series())
    applied.edit(applied.root / "patches/series.toml", '["c/two.c"]', "[]")
    export.export(applied.series())
    assert not (applied.root / "ggml_kernels/c/two.c").exists()


def test_a_hook_that_leans_on_an_unrelated_patch_is_refused_until_it_is_moved(applied):
    fix_up(applied, "HEAD", "src/core.c", "int hook_one;\n", "int hook_one;\nint too_close;\n")
    with pytest.raises(
        UserError, match=r"patch 'two' do not apply with its dependencies alone(?s:.*)the hooks of 'one'"
    ):
        export.export(applied.series())
    applied.edit(applied.tree / "src/core.c", "int too_close;\n", "")
    fix_up(applied, "HEAD~1", "src/core.c", "int line_20;\n", "int line_20;\nint far_enough;\n")
    export.export(applied.series())
    assert "+int far_enough;" in (applied.root / "patches/two.patch").read_text()


def test_standalone_patches_give_the_same_tree_with_plain_git_am(applied, tmp_path):
    written = export.standalone(applied.series(), tmp_path / "out")
    assert [path.name for path in written] == ["0001-base.patch", "0002-one.patch", "0003-two.patch"]
    applied.git("am", "-q", *written, cwd=applied.upstream)
    assert applied.git("rev-parse", "HEAD^{tree}", cwd=applied.upstream) == applied.git("rev-parse", "HEAD^{tree}")


def test_the_real_standalone_patches_give_the_same_tree_with_plain_git_am(tmp_path, monkeypatch):
    real = series.load()
    with paths.cache_lock():
        expected = tree.apply(real).git("rev-parse", "HEAD^{tree}")
        written = export.standalone(real, tmp_path / "out")
        clone = tree.stock(real.pin).copy_to(tmp_path / "clone")
    clone.git("reset", "--quiet", "--hard")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    identity = ["-c", "user.name=A User", "-c", "user.email=user@example.org"]
    subprocess.run(["git", *identity, "am", "--quiet", *written], cwd=clone.path, check=True)
    assert clone.git("rev-parse", "HEAD^{tree}") == expected


def test_the_real_series_is_in_its_stable_form():
    with paths.cache_lock():
        tree.apply(series.load())
        assert export.export(series.load(), dry_run=True) == NO_DRIFT
