import http.server
import threading

import pytest

from harness.execute import arms
from harness.redact import redacted


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("from https://me:secret@host/x.git: no", "from https://host/x.git: no"),
        ("'HTTP://me:se/c@r:et@host:8/x'", "'HTTP://host:8/x'"),
        ("https://token@host/x", "https://host/x"),
        ("/work/https:/me:secret@host/x.gguf", "/work/https:/host/x.gguf"),
        ("ssh://git:secret@host/x", "ssh://git@host/x"),
        *((plain, plain) for plain in ("ssh://git@host/x", "git@host:x.git", "https://host/x@v1", "to a@b.org")),
    ],
)
def test_credentials_go_and_the_rest_stays(text, shown):
    assert redacted(text) == shown


@pytest.fixture
def host(monkeypatch):
    """A server of the test's own, which has no repository."""

    class Empty(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "args", [("apply", "--upstream"), ("rebase", "--upstream"), ("apply",), ("ab", "--legacy", "-m")]
)
def test_no_message_or_file_holds_a_password(applied, host, args):
    failed = applied.harness(*args, f"http://me:hunter2@{host}/x.git")
    assert failed.returncode == 2
    assert host in failed.stderr
    assert "hunter2" not in failed.stdout + failed.stderr
    assert not [path for path in applied.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_result_records_no_password(monkeypatch):
    monkeypatch.setenv("CUDA_MIRROR", "https://me:secret@host/cuda")
    assert arms.inherited_variables()["CUDA_MIRROR"] == "https://host/cuda"
