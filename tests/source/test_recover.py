"""What people made in the cache outlives it."""

import shutil

from harness.pr import branch
from harness.source import copies, export, tree


def empty_the_cache(project):
    shutil.rmtree(project.home)
    tree.stock(project.series().pin, str(project.upstream))


def commit_edit(project, old, new):
    project.edit(project.tree / "src/two.c", old, new)
    project.git("commit", "-qa", "--fixup", ":/^add two")
    return project.git("rev-parse", "HEAD")


def test_commits_to_the_patched_tree_come_back_and_export_beside_later_edits(applied):
    assert not copies.listed()
    commit_edit(applied, "= 2", "= 3")
    last = commit_edit(applied, "= 3", "= 4")
    empty_the_cache(applied)
    applied.edit(applied.root / "ggml_kernels/c/shared.h", "1", "7")
    assert "harness recover" in applied.harness("apply").stderr

    (line,) = applied.harness("recover").stdout.splitlines()
    assert line.split()[:2] == [last[:12], "patched"]
    for _ in range(2):
        assert applied.harness("recover", last).returncode == 0
    assert applied.git("rev-parse", "HEAD") == last
    export.export(applied.series())
    assert (applied.root / "ggml_kernels/c/two.c").read_text() == "int two = 4;\n"
    assert "7" in (applied.root / "ggml_kernels/c/shared.h").read_text()
    assert not copies.listed()


def test_recovering_overwrites_no_newer_work(applied):
    old = commit_edit(applied, "= 2", "= 3")
    applied.git("checkout", "-q", "--detach", "HEAD^")
    new = commit_edit(applied, "= 2", "= 5")
    refused = applied.harness("recover", old)
    assert (refused.returncode, "unexported commits" in refused.stderr) == (2, True)
    assert applied.git("rev-parse", "HEAD") == new
    assert applied.harness("recover", "nothing").returncode == 2


def test_a_stash_comes_back(applied):
    applied.edit(applied.tree / "src/two.c", "= 2", "= 3")
    applied.git("stash")
    empty_the_cache(applied)
    (copy,) = copies.listed()
    assert applied.harness("recover", copy.commit).returncode == 0
    assert "+int two = 3;" in applied.git("stash", "show", "-p")


def test_commits_from_before_the_hook_are_copied_and_a_users_hook_folder_does_not_stop_it(applied, monkeypatch):
    (applied.tree / ".git/hooks/reference-transaction").unlink()
    (config := applied.root / "gitconfig").write_text("[core]\nhooksPath = /nowhere\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    first = commit_edit(applied, "= 2", "= 3")
    assert not copies.listed()
    assert applied.harness("apply").returncode == 2
    assert [copy.commit for copy in copies.listed()] == [first[:12]]
    second = commit_edit(applied, "= 3", "= 4")
    assert [copy.commit for copy in copies.listed()] == [second[:12]]


def test_a_pr_branch_comes_back(applied):
    made = branch.of_patch(applied.series(), "two")
    made.save()
    work = made.checkout.path
    applied.git("checkout", "-q", made.name, cwd=work)
    assert not copies.listed()
    applied.git("commit", "-q", "--amend", "-m", "My own words", cwd=work)
    mine = applied.git("rev-parse", "HEAD", cwd=work)
    empty_the_cache(applied)
    assert "the branch pr/two" in applied.harness("recover", mine).stdout
    assert applied.git("rev-parse", "pr/two", cwd=work) == mine
