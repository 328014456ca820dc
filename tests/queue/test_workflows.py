"""The workflows and the shell scripts, as linters see them, and the promises of docs/contributing.md."""

import re
import shutil
import subprocess

import pytest
import yaml

from harness import paths
from harness.queue import pulls

ROOT = paths.PACKAGE.parent
FILES = sorted(ROOT.glob(".github/workflows/*"))
WORKFLOWS = {file.name: yaml.load(file.read_text(), yaml.BaseLoader) for file in FILES}
JOBS = {(file, name): job for file, workflow in WORKFLOWS.items() for name, job in workflow["jobs"].items()}
SCRIPTS = [ROOT / ".ci/run", *ROOT.glob("scripts/*.sh"), *ROOT.glob(".github/runner/*.sh")]


@pytest.mark.parametrize(("linter", "files"), [("actionlint", FILES), ("shellcheck", SCRIPTS)], ids=["yml", "sh"])
def test_the_linter_finds_nothing(linter, files):
    if not shutil.which(linter):
        pytest.skip(f"needs {linter}")
    linted = subprocess.run([linter, *files], cwd=ROOT, capture_output=True, text=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")


def test_only_jobs_that_run_nothing_but_mains_queue_can_write():
    def writes(file, job):
        return "write" in job.get("permissions", WORKFLOWS[file]["permissions"]).values()

    writers = {key: job for key, job in JOBS.items() if writes(key[0], job)}
    assert set(writers) == {("gpu.yml", "next"), ("gpu.yml", "report")}
    assert set(WORKFLOWS["gpu.yml"]["on"]) == {"workflow_run", "schedule", "workflow_dispatch"}
    assert JOBS["gpu.yml", "next"]["if"] == f"github.ref == 'refs/heads/{pulls.BRANCH}'"
    for job in writers.values():
        assert job["runs-on"].startswith("ubuntu-")
        for step in job["steps"]:
            if "run" in step:
                assert step["run"].startswith("scripts/run.sh queue ")
            elif step["uses"].startswith("actions/download-artifact@"):
                assert step["with"]["path"].startswith("${{ runner.temp }}/")
            else:
                assert step["uses"].startswith("actions/checkout@")


def test_no_checkout_names_a_ref_or_keeps_the_token():
    checkouts = [s["with"] for job in JOBS.values() for s in job["steps"] if "checkout" in s.get("uses", "")]
    assert {(options["persist-credentials"], options.get("ref")) for options in checkouts} == {("false", None)}


def test_no_text_of_a_pull_request_reaches_a_shell():
    assert not [step for job in JOBS.values() for step in job["steps"] if "${{" in step.get("run", "")]
    assert set(re.findall(r"\$\{\{ *(.*?) *\}\}", "".join(file.read_text() for file in FILES))) == {
        "github.event.pull_request.number || github.sha",
        "github.token",
        "matrix.arch",
        "needs.next.outputs.commit",
        "needs.next.outputs.number",
        "runner.temp",
        "steps.queue.outputs.commit",
        "steps.queue.outputs.number",
        "vars.GGML_KERNELS_DRAFTS",
    }


def test_every_update_is_prechecked_and_wakes_one_gpu_run_at_a_time():
    gpu = WORKFLOWS[pulls.WORKFLOW]
    assert WORKFLOWS[pulls.PRECHECK]["on"]["pull_request"] == ""  # no filter
    assert gpu["on"]["workflow_run"]["workflows"] == [WORKFLOWS[f]["name"] for f in (pulls.PRECHECK, "review.yml")]
    assert gpu["concurrency"] == {"group": "gpu", "cancel-in-progress": "false"}
    assert [key for key, job in JOBS.items() if "self-hosted" in job["runs-on"]] == [(pulls.WORKFLOW, "measure")]
