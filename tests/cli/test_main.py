import re
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import typer

from harness import paths
from harness.build import builds
from harness.cli.main import create_app, main
from harness.source import series


def test_apply_prints_the_tree_alone_and_export_check_reports_drift(miniature):
    made = miniature.harness("apply", "--upstream", str(miniature.upstream))
    assert (made.returncode, made.stdout) == (0, f"{miniature.tree}\n")
    assert miniature.harness("export", "--check").returncode == 0

    miniature.edit(miniature.tree / "src/two.c", "2", "22")
    miniature.git("commit", "-qa", "--fixup", "HEAD")
    drifted = miniature.harness("export", "--check")
    assert (drifted.returncode, drifted.stdout) == (1, f"{miniature.root / 'ggml_kernels/c/two.c'}\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["apply", "--only", "[bold]nope"], "unknown patch '[bold]nope'"),
        (["apply", "--only", "one", "--only", "two"], "--only takes one value"),
        (["profile", "-m", "tiny", "-m", "2b"], "--model takes one value"),
        (["report", "\x1b[2J caf\udce9"], r"\x1b[2J caf\udce9"),
        (["build", "--cpu", "--arch", "90"], "do not go together"),
        (["export", "--standalone", "/dev/null/out"], "Not a directory"),
    ],
)
def test_bad_input_gets_one_line_and_status_two(applied, args, message):
    refused = applied.harness(*args)
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (2, "", 1)
    assert message in refused.stderr


def test_doctor_names_the_remedy_for_a_missing_compiler(miniature, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    examined = miniature.harness("doctor")
    assert examined.returncode == 1
    assert "no-such-compiler is not on PATH" in examined.stdout
    assert "apt install build-essential" in examined.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_child_and_no_lock(applied, tmp_path, number, wait_until, is_running):
    pid = tmp_path / "pid"
    slow_compiler = tmp_path / "slow.sh"
    slow_compiler.write_text(f"echo $$ > '{pid}.new'; mv '{pid}.new' '{pid}'; exec sleep 600\n")
    with (applied.tree / "CMakeLists.txt").open("a") as file:
        file.writelines(f"add_custom_target({name})\n" for name in builds.TOOLS)
        file.write(f'add_custom_target(llama-server sh "{slow_compiler}")\n')
    applied.git("commit", "-qa", "--fixup", "HEAD")
    assert applied.harness("export").returncode == 0

    with subprocess.Popen(applied.command("build", "--cpu"), stderr=subprocess.PIPE, text=True) as running:
        wait_until(lambda: pid.exists() or running.poll() is not None)
        running.send_signal(number)
        stderr = running.communicate()[1]
    if number == signal.SIGKILL:
        wait_until(lambda: not is_running(int(pid.read_text())))
    else:
        assert running.returncode == 130, stderr
        assert "Traceback" not in stderr
        assert stderr.splitlines()[-1].startswith("interrupted")
    assert not is_running(int(pid.read_text()))
    assert applied.harness("apply").returncode == 0


def test_an_interrupt_while_the_commands_load_leaves_no_traceback():
    code = "from harness.cli import main, attention; import signal\n"
    code += "attention.register = lambda app: signal.raise_signal(signal.SIGINT)\nmain.main(['doctor'])"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert ran.returncode == 130, ran.stderr
    assert ran.stderr.startswith("interrupted")


def test_a_fault_of_the_harness_is_not_taken_for_a_regression(monkeypatch, capsys):
    monkeypatch.setattr(series, "load", lambda: 1 / 0)
    with pytest.raises(SystemExit, match="2"):
        main(["apply"])
    assert re.fullmatch(r"error: the harness failed with ZeroDivisionError.*\n", capsys.readouterr().err)


def test_a_clone_that_asks_for_crlf_has_scripts_that_run(tmp_path):
    root = paths.PACKAGE.parent
    checkout = ["git", "-C", root, "-c", "core.autocrlf=true", "checkout-index", f"--prefix={tmp_path}/"]
    subprocess.run([*checkout, "scripts/run.sh", ".ci/run", "patches/base.patch"], check=True)
    assert [b"\r" in path.read_bytes() for path in tmp_path.glob("*/*")] == [False] * 3


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    root = paths.PACKAGE.parent
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=root, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")
    with zipfile.ZipFile(wheel) as archive:
        carried = set(archive.namelist())
    assert "harness/native/decode-logits.cpp" in carried
    for name in paths.DATA_FOLDERS:
        assert any(entry.startswith(f"harness/data/{name}/") for entry in carried)
    code = "from harness.source import series; s = series.load(); print(s.root, s.digest())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=site, text=True)
    assert printed.strip() == f"{site / 'harness/data'} {series.load().digest()}"


def commands(group, words=("harness",)):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def manual():
    root = paths.PACKAGE.parent
    return {page: page.read_text() for page in (root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md"))}


def test_the_reference_has_every_command_and_help_has_every_flag():
    known = dict(commands(typer.main.get_command(create_app())))
    table = (paths.PACKAGE.parent / "docs/reference.md").read_text().partition("| Exit status")[0]
    assert set(re.findall("`(harness [a-z ]+)`", table)) == set(known)
    options = (each for command in known.values() for each in command.params if each.param_type_name == "option")
    assert [option.opts for option in options if not option.help] == []


def test_every_command_that_the_manual_or_a_message_shows_exists_with_its_flags():
    known = dict(commands(typer.main.get_command(create_app())))
    texts = [*manual().values(), *(path.read_text() for path in paths.PACKAGE.rglob("*.py"))]
    shown = re.findall(r"(?:`harness|^harness|run\.sh) ([a-z][^`#&)\n]*)", "\n".join(texts), re.MULTILINE)
    assert len(shown) > 100
    for line in shown:
        (name,) = [name for name in known if f"harness {line} ".startswith(f"{name} ")] or [None]
        assert name or line.split()[0] in ("model", "queue"), line
        flags = {flag for each in known[name].params for flag in each.opts} if name else set()
        assert set(re.findall(r"(?<= )--?[a-z-]+", line)) <= flags | {"--help"}, line


def test_the_manuals_links_lead_somewhere():
    pages = manual()
    for page, text in pages.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings)], (
                page,
                anchor,
            )
