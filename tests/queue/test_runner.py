"""The runner's scripts, in real sandboxes. The harness, the GPU and the system's tools are stand-ins."""

import os
import shutil
import subprocess
import tarfile

import pytest

from harness import paths

ROOT = paths.PACKAGE.parent
ALLOWED = "some/repo/.github/workflows/gpu.yml@refs/heads/main"

# Its result files say which notes the tree and the cache held, and what it saw of the runner.
HARNESS = """#!/bin/sh
for output; do :; done
cp -- *.note /cache
echo "$1:" $(cat /cache/*.note) ${GITHUB_TOKEN:-} $(cat 'RUNNER_FILE' 2>/dev/null) $GGML_KERNELS_DRAFTS >"$output"
[ ! -e extra.sh ] || . ./extra.sh
"""


def script(path, text):
    paths.write_if_changed(path, text.encode())
    path.chmod(0o755)


@pytest.fixture
def measure(bwrap, miniature, tmp_path):
    """Runs measure.sh for a request that adds `files`. Main has moved on since it was opened."""
    origin, runner = miniature.upstream, tmp_path / "the runner é"

    def git(*args):
        return miniature.git(*args, cwd=origin)

    def commit(files):
        for name, text in files.items():
            script(origin / name, text)
        git("add", ".")
        git("commit", "-qm", "a change")
        return git("rev-parse", "HEAD")

    script(runner / "credentials", "the-credentials")
    start = commit({"scripts/run.sh": HARNESS.replace("RUNNER_FILE", str(runner / "credentials"))})
    commit({"a.note": "main\n"})
    git("clone", "-q", origin, runner / "checkout")

    def run(files):
        git("switch", "-q", "--detach", start)
        out = runner / "temp" / "results"
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        command = [ROOT / ".github/runner/measure.sh", commit(files), runner / "cache", out]
        env = os.environ | {"GITHUB_TOKEN": "the-token", "GGML_KERNELS_DRAFTS": "drafts"}
        subprocess.run(command, cwd=runner / "checkout", env=env, check=True)
        assert list(out.parent.iterdir()) == [out]
        return {str(file.relative_to(out)): file.read_text().strip() for file in out.glob("*/*")}

    return run


def results(side, notes, names=("check", "ab", "eval")):
    return {f"{side}/{name}.json": f"{name}: {notes} drafts" for name in names}


def test_main_and_the_merge_are_measured_with_nothing_of_the_runner_or_of_an_earlier_request(measure):
    for name in ("first", "second"):
        made = measure({f"{name}.note": f"{name}\n"})
        assert made == results("baseline", "main") | results("candidate", f"main {name}")


def test_a_request_that_does_not_merge_leaves_the_baseline_alone(measure):
    assert measure({"a.note": "conflict\n"}) == results("baseline", "main")


def test_both_sides_are_told_what_the_request_changes(measure, tmp_path):
    made = measure({"extra.sh": '[ "$1" != ab ] || cp "$4" "$output"\n', "é.cu": ""})
    assert made["candidate/ab.json"] == "extra.sh\né.cu"
    assert (tmp_path / "the runner é/temp/results/changed").read_text() == "extra.sh\né.cu\n"


def test_a_failed_step_stops_no_other_and_only_plain_result_files_come_out(measure):
    extra = 'touch ../results/other.json; [ "$1" != ab ] || ln -sf check.json "$output"; exit 1\n'
    assert measure({"extra.sh": extra}) == results("baseline", "main") | results("candidate", "main", ["check", "eval"])


@pytest.mark.parametrize(
    ("configured", "workflow", "admitted"),
    [
        (ALLOWED, ALLOWED, True),
        (ALLOWED, ALLOWED.replace("heads/main", "pull/1/merge"), False),
        (ALLOWED, ALLOWED.replace("gpu.yml", "precheck.yml"), False),
        ("", "", False),
    ],
)
def test_the_hook_ends_the_worker_of_any_other_workflow(tmp_path, configured, workflow, admitted):
    hook = shutil.copy(ROOT / ".github/runner/admit.sh", tmp_path)
    (tmp_path / "workflow").write_text(f"{configured}\n")
    worker = ["sh", "-c", 'sh -e "$0"; echo "the job ran after status $?"', hook]
    ended = subprocess.run(worker, env=os.environ | {"GITHUB_WORKFLOW_REF": workflow}, capture_output=True, text=True)
    assert ended.stdout == ("the job ran after status 0\n" if admitted else "")
    assert ("takes jobs of" in ended.stderr) != admitted


@pytest.fixture
def machine(tmp_path):
    """The folders that the set-up writes to, and stand-ins that log their calls."""
    log = '#!/bin/sh\necho "${0##*/} $*" >>/home/calls\n'
    for name in ("nvidia-smi", "apt-get", "python3", "useradd", "chown", "systemctl", "bwrap", "apparmor_parser"):
        script(tmp_path / "usr/local/bin" / name, log)
    script(tmp_path / "usr/local/bin/runuser", f'{log}shift 3; exec "$@"\n')
    for name, effect in (("config.sh", ".runner"), ("svc.sh", ".service"), ("bin/installdependencies.sh", "bin")):
        script(tmp_path / "runner" / name, f"{log}touch {effect}\n")
    for name in ("etc/systemd/system", "etc/apparmor.d", "run/systemd/system", "home"):
        (tmp_path / name).mkdir(parents=True)
    with tarfile.open(tmp_path / "home/a runner:1.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "runner", ".")
    return tmp_path


@pytest.fixture
def set_up(bwrap, machine):
    """Runs the script with those folders in place of the system's, and with no network."""

    def run(*flags, repository="some/repo", archive="a runner:1.tar.gz", uid=0):
        sandbox = ["bwrap", "--unshare-all", "--unshare-user", "--uid", str(uid), "--dev", "/dev", "--chdir", "/home"]
        for name in ("/usr", "/bin", "/lib", "/lib64"):
            sandbox += ["--ro-bind-try", name, name]
        for name in ("usr/local", "etc", "run", "home"):
            sandbox += ["--bind", machine / name, f"/{name}"]
        sandbox += ["--ro-bind", ROOT, "/project", "--clearenv", "--setenv", "PATH", "/usr/local/bin:/usr/bin:/bin"]
        command = [*sandbox, "/project/scripts/setup_gpu_runner.sh", *flags, repository, archive]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_the_set_up_registers_an_unprivileged_runner_behind_the_hook_once(set_up, machine):
    before = set(machine.rglob("*"))
    assert "+ ./svc.sh start" in set_up("--dry-run").stdout
    assert set(machine.rglob("*")) == before

    made = set_up()
    assert made.returncode == 0, made.stderr
    calls = (machine / "home/calls").read_text()
    assert "runuser -u ggml-runner -- ./config.sh --url https://github.com/some/repo " in calls
    assert " --labels gpu " in calls
    assert calls.endswith("svc.sh install ggml-runner\nsvc.sh start\n")
    hook = machine / (machine / "home/ggml-runner/runner/.env").read_text().partition("HOOK_JOB_STARTED=/")[2].strip()
    assert hook.read_text() == (ROOT / ".github/runner/admit.sh").read_text()
    assert hook.with_name("workflow").read_text() == f"{ALLOWED}\n"
    assert "set up in /home/ggml-runner/runner already" in set_up().stderr


@pytest.mark.parametrize(
    ("options", "broken", "message"),
    [
        ({"repository": "some/repo/tree"}, None, "OWNER/REPO"),
        ({"repository": "repo"}, None, "OWNER/REPO"),
        ({"archive": "missing.tar.gz"}, None, "is not GitHub's runner"),
        ({"uid": 1000}, None, "Run it with sudo"),
        ({}, "nvidia-smi", "no NVIDIA GPU"),
        ({}, "python3", "older than 3.11"),
        ({}, "bwrap", "make a sandbox"),
    ],
)
def test_the_set_up_names_what_is_wrong_and_registers_nothing(set_up, machine, options, broken, message):
    if broken:
        script(machine / "usr/local/bin" / broken, "#!/bin/sh\nexit 1\n")
    refused = set_up(**options)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert message in refused.stderr
    assert not (machine / "home/ggml-runner").exists()
