"""The commands that messages print are run as they are printed."""

import ast
import re
import shlex
import subprocess

import pytest

from harness import paths
from harness.build import builds, toolkit
from harness.cli.main import main
from harness.models import synth
from harness.source import series

# With the words that a user fills in, and the exit status. A command that would start a long build stops before it.
BUILDS = "builds"
ON_THE_SERIES = {
    "ab --legacy": ("ab --legacy", BUILDS),
    "ab --legacy --base --only {} -o ab.json": ("ab --legacy --base --only fwht -o ab.json", BUILDS),
    "build": ("build", BUILDS),
    "build{}": ("build --arch 90", BUILDS),
    "bundle --arch SM": ("bundle --arch 90", BUILDS),
    "bundle --arch {}": ("bundle --arch 86", BUILDS),
    "bundle --base": ("bundle --base --arch 90", BUILDS),
    "capture": ("capture {model} out.npz", BUILDS),
    "check": ("check", BUILDS),
    "check -o": ("check -o check.json", BUILDS),
    "eval": ("eval", BUILDS),
    "install": ("install --prefix here --arch 90", BUILDS),
    "lint": ("lint", BUILDS),
    "quality": ("quality {model}", BUILDS),
    "report": ("report {result}", 0),
}
ON_THE_MINIATURE = ["apply", "export", "recover", "doctor"]
IN_A_CONFLICT = ["rebase --upstream PATH_OR_URL", "rebase --continue", "rebase --abort"]
NEEDS_A_GPU = "check --sanitize{} -o check.json"
# These need a state that other tests make, and run there.
ELSEWHERE = {
    "ab": "measure/test_ab.py",
    "queue next": "queue/test_queue.py",
    "rebase --upstream llama-cpp-python==VERSION": "source/test_rebase.py",
    "recover COMMIT": "source/test_recover.py",
}


def messages():
    """Each string of the harness but its docstrings, with {} for what is filled in."""
    for path in paths.PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        inner = [node.value for node in nodes if isinstance(node, ast.Expr)]
        inner += [part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values]
        for node in set(nodes) - set(inner):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_no_printed_command_is_left_out():
    printed = {each.strip() for text in messages() for each in re.findall(r"(?:^|`|: )harness ([a-z][^`(\n]*)", text)}
    assert printed == {*ON_THE_SERIES, *ON_THE_MINIATURE, *IN_A_CONFLICT, NEEDS_A_GPU, *ELSEWHERE}


def run(line, monkeypatch):
    def stop(*args, **options):
        raise SystemExit(BUILDS)

    for module in (builds, toolkit):
        monkeypatch.setattr(module, "ensure", stop)
    with pytest.raises(SystemExit) as ending:
        main(shlex.split(line))
    return ending.value.code


@pytest.mark.parametrize(("line", "status"), ON_THE_SERIES.values())
def test_a_command_is_accepted(cpu_build, tmp_path, monkeypatch, line, status):
    files = {"model": synth.ensure("tiny-llama"), "result": paths.data("bench") / "results/fold-quality.json"}
    monkeypatch.chdir(tmp_path)
    assert run(line.format_map({name: shlex.quote(str(path)) for name, path in files.items()}), monkeypatch) == status


@pytest.mark.gpu
def test_the_command_for_the_sanitizers_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toggled = next(patch.name for patch in series.load().patches if patch.toggle)
    assert run(NEEDS_A_GPU.format(f" --only {toggled}"), monkeypatch) == BUILDS


@pytest.mark.parametrize("line", ON_THE_MINIATURE)
def test_a_command_runs_to_its_end(applied, line):
    done = applied.harness(line)
    assert done.returncode == 0, done.stderr


def follow(project, refused, hint, **words):
    """Run the git command that a refusal prints after `hint`."""
    assert refused.returncode != 0
    line = re.search(rf"{hint}\s*`?(git [^`\n]*)", refused.stderr)[1]
    for word, value in words.items():
        line = line.replace(word, value)
    return project.git(*shlex.split(line)[1:], cwd=project.root)


@pytest.mark.parametrize(("commit", "hint"), [(False, "To set them aside:"), (True, "To drop them:")])
def test_edits_in_the_way_go_as_advised(applied, commit, hint):
    applied.edit(applied.tree / "src/two.c", "= 2", "= 3")
    if commit:
        applied.git("commit", "-qa", "--fixup", "HEAD")
    applied.edit(applied.root / "ggml_kernels/c/shared.h", "1", "7")
    follow(applied, applied.harness("apply"), hint)
    assert applied.harness("apply").returncode == 0


def test_a_stopped_git_rebase_ends_as_advised(applied):
    applied.git("-c", "sequence.editor=echo break >>", "rebase", "-qi", "HEAD^")
    follow(applied, applied.harness("export"), "End it with")
    assert applied.harness("export").returncode == 0


def test_a_commit_gets_its_patch_as_advised(applied):
    applied.edit(applied.tree / "src/two.c", "= 2", "= 3")
    applied.git("commit", "-qam", "a change")
    follow(applied, applied.harness("export"), "Name one:", NAME="two")
    assert applied.harness("export").returncode == 0
    assert (applied.root / "ggml_kernels/c/two.c").read_text() == "int two = 3;\n"


def test_the_trees_side_of_a_clash_is_shown(applied):
    applied.edit(applied.tree / "src/two.c", "= 2", "= 3")
    applied.git("commit", "-qa", "--fixup", "HEAD")
    applied.edit(applied.root / "ggml_kernels/c/two.c", "= 2", "= 4")
    assert "+int two = 3;" in follow(applied, applied.harness("export"), "The tree's side:")


def test_a_conflict_is_resolved_as_advised(applied):
    applied.edit(applied.upstream / "src/core.c", "int line_10;\n", "int line_10;\nint theirs;\n")
    applied.git("commit", "-qam", "progress", cwd=applied.upstream)
    start, go_on, give_up = (
        shlex.split(line.replace("PATH_OR_URL", f"'{applied.upstream}'")) for line in IN_A_CONFLICT
    )
    assert [applied.harness(*words).returncode for words in (start, give_up)] == [1, 0]
    stopped = applied.harness(*start)
    work = applied.home / "rebase/llama.cpp"
    subprocess.run(["sed", "-i", "/^[<|=>]/d", work / "src/core.c"], check=True)
    follow(applied, stopped, "Then:")

    (work / "my notes").touch()
    follow(applied, applied.harness(*go_on), "then:")
    follow(applied, applied.harness(*go_on), "Take it out:")
    assert applied.harness(*go_on).returncode == 0
