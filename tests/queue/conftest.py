"""A mock of GitHub's API on loopback, invented results, and bubblewrap."""

import itertools
import json
import shutil
import subprocess
import threading
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pytest

from harness import paths
from harness.attention import result as evaluation
from harness.check.pool import CheckResult
from harness.check.result import CheckFile
from harness.cli.main import main
from harness.execute.conditions import Conditions
from harness.measure.monitor import Snapshot
from harness.measure.result import FORMAT, Check, Result, Row, Run, Sample

PERMISSIONS = {"owner": "admin", "maintainer": "write", "passer-by": "read"}


@dataclass
class GitHub:
    """One repository. Like the real one, it lists pull requests, runs and statuses newest first."""

    pulls: dict = field(default_factory=dict)
    reviews: dict = field(default_factory=dict)
    runs: list = field(default_factory=list)
    statuses: dict = field(default_factory=dict)
    comments: list = field(default_factory=list)
    dispatches: list = field(default_factory=list)
    outage: str | None = None
    ticks: itertools.count = field(default_factory=itertools.count)

    def now(self):
        return f"{(datetime(2026, 1, 1) + timedelta(seconds=next(self.ticks))).isoformat()}Z"

    def open(self, *, approved=True, **push):
        number = len(self.pulls) + 1
        self.pulls[number] = {"number": number, "state": "open", "locked": False, "base": "main", "title": "$(title)"}
        self.reviews[number] = []
        self.push(number, **push)
        if approved:
            self.review(number)
        return number

    def push(self, number, precheck="success", commit=None):
        commit = commit or f"{len(self.runs) + 1:040x}"
        self.pulls[number]["head"] = {"sha": commit, "ref": "$(branch)"}
        run = {"id": len(self.runs), "head_sha": commit, "conclusion": precheck, "created_at": self.now()}
        self.runs.insert(0, run | {"event": "pull_request"})

    def review(self, number, state="APPROVED", by="maintainer", body=""):
        review = {"state": state, "user": by and {"login": by}, "body": body, "submitted_at": self.now()}
        self.reviews[number].append(review | {"commit_id": self.head(number)})

    def head(self, number):
        return self.pulls[number]["head"]["sha"]

    def status(self, number):
        return self.statuses[self.head(number)][0]["state"]

    def answer(self, method, path, query, body):
        def page(items):
            size = min(int(query.get("per_page", 30)), 100)
            return items[(int(query.get("page", 1)) - 1) * size :][:size]

        def having(items, *keys):
            return [item for item in items if all(item[key] == query[key] for key in keys if key in query)]

        match method, *path.removeprefix("/repos/some/repo/").split("/"):
            case "GET", "pulls":
                pulls = having(self.pulls.values(), "state", "base")
                return page(pulls if query.get("direction") == "asc" else pulls[::-1])
            case "GET", "pulls", number, "reviews":
                return page(self.reviews[int(number)])
            case "GET", "collaborators", login, "permission" if login in PERMISSIONS:
                return {"permission": PERMISSIONS[login]}
            case "GET", "commits", commit, "statuses":
                return page(self.statuses.get(commit, []))
            case "GET", "actions", "workflows", "precheck.yml", "runs":
                return {"workflow_runs": page(having(self.runs, "head_sha", "event"))}
            case "POST", "statuses", commit:
                self.statuses.setdefault(commit, []).insert(0, body | {"created_at": self.now()})
            case "POST", "issues", number, "comments" if len(body["body"]) <= 65_536:
                self.comments.append((int(number), body["body"]))
            case "POST", "actions", "workflows", "gpu.yml", "dispatches":
                self.dispatches.append(body)
            case _:
                return None
        return {}


@pytest.fixture
def github(monkeypatch):
    state = GitHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url = urlsplit(self.path)
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            if self.headers["Authorization"] != "Bearer the-token":
                return self.send_error(401)
            if state.outage and state.outage in url.path:
                return self.send_error(502)
            answer = state.answer(self.command, unquote(url.path), dict(parse_qsl(url.query)), body)
            if answer is None:
                return self.send_error(404)
            self.send_response(200)
            if isinstance(answer, list) and len(answer) == 100:
                query = dict(parse_qsl(url.query))
                following = urlencode(query | {"page": int(query.get("page", 1)) + 1})
                self.send_header("Link", f'<{address}{url.path}?{following}>; rel="next"')
            self.end_headers()
            return self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST = respond

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {"API_URL": address, "SERVER_URL": address, "REPOSITORY": "some/repo", "RUN_ID": "7"}
        for name, value in (variables | {"TOKEN": "the-token"}).items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield state
        server.shutdown()


@pytest.fixture
def queue(github, capsys):
    """Runs `harness queue` against the mock, for its status, stdout and stderr."""

    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main(["queue", *map(str, args)])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def measured(tmp_path):
    """Writes one side's three files, as the runner would. Both sides start equal."""

    def write(side, *, gpu="Some GPU", ns=1000, error=0.01, passed=True, names=("x",)):
        setup = Conditions(gpu, "580", {"tree": "a" * 40}, None, {})
        arms = {"legacy": [Sample(0, [2000])] * 2, "patched": [Sample(0, [ns])] * 2}
        rows = [Row(name, "ops", "hash", 2, samples=arms, unproven={arm: [] for arm in arms}) for name in names]
        runs, checks = [Run("2026-01-01", Snapshot())], [Check("ops A", "patched", True, 1, "")]
        problem = evaluation.Problem(evaluation.Shape(64, 8), 64, "f16", "normal")
        settings = [
            evaluation.Row(problem, name, name, trials=[evaluation.Trial(0, its_error, 1000, 1)])
            for name, its_error in ((evaluation.EXACT, 0.0), ("pool", error))
        ]
        files = {
            "ab": Result(FORMAT, setup, {}, runs=runs, checks=checks, rows=rows),
            "check": CheckFile("check", 1, setup, True, 1.0, 1.0, [CheckResult("logits", "patched", passed, 1, "")]),
            "eval": evaluation.Result(evaluation.KIND, evaluation.FORMAT, "", setup, False, 0.9, rows=settings),
        }
        for name, file in files.items():
            paths.write_if_changed(tmp_path / "résultats" / side / f"{name}.json", json.dumps(asdict(file)).encode())
        return tmp_path / "résultats"

    write("baseline")
    write("candidate")
    return write


@pytest.fixture(scope="session")
def bwrap():
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    probe = subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"])
    if probe.returncode:
        pytest.skip("this machine does not let bubblewrap make a sandbox")
