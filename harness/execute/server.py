"""A real llama-server on loopback."""

import re
import subprocess
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from harness import process
from harness.errors import CheckFailed

PROGRAM = "llama-server"

_HOST = "127.0.0.1"
_LISTENING = re.compile(rf"listening on http://{re.escape(_HOST)}:(\d+)")
_KEPT_LINES = 100
_EXIT_SECONDS = 2


@dataclass(frozen=True)
class Server:
    client: httpx.Client
    pid: int

    def complete(self, request: Mapping[str, object]) -> list[dict[str, Any]]:
        """The answer for each prompt of a request."""
        response = self.client.post("/completion", json=request)
        _require_success(response)
        answer = response.json()
        return answer if isinstance(answer, list) else [answer]

    def stream(self, request: Mapping[str, object]) -> Generator[bytes, None, None]:
        """The events of an answer, in the pieces in which they arrive. Closing it cancels the request."""
        with self.client.stream("POST", "/completion", json={**request, "stream": True}) as response:
            _require_success(response)
            yield from response.iter_raw()


def _require_success(response: httpx.Response) -> None:
    if not response.is_success:
        response.read()
        raise CheckFailed(f"{PROGRAM} answered with status {response.status_code}: {response.text}")


@contextmanager
def running(cmd: process.Command, env: Mapping[str, str], timeout: float) -> Iterator[Server]:
    """A ready server that ends cleanly with the block. A crash, or a life past `timeout`, raises CheckFailed."""
    # The server picks the port, so no other program can be behind it.
    with process.spawn([*cmd, "--host", _HOST, "--port", "0"], env=env, stderr=subprocess.STDOUT) as child:
        log, expired = _Log(child), threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        watchdog = threading.Timer(timeout, expire)
        watchdog.start()
        fault = None
        try:
            if port := log.wait_for_port():
                with httpx.Client(base_url=f"http://{_HOST}:{port}", timeout=None, trust_env=False) as client:
                    yield Server(client, child.pid)
                # A tracer writes its last records as the process exits.
                child.terminate()
            else:
                fault = "it never listened"
            child.wait()
        except (OSError, httpx.HTTPError, ValueError) as error:
            fault = repr(error)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)
        finally:
            watchdog.cancel()
            status = child.poll()
            child.kill()
            log.join()
    if expired.is_set():
        raise process.TimedOut(f"stopped {PROGRAM}, which was still running after {timeout:g} s")
    if status:
        raise CheckFailed(process.describe_failure(subprocess.CompletedProcess(cmd, status, "".join(log.lines), "")))
    if fault:
        raise CheckFailed(f"{PROGRAM} gave no answer: {fault}")


class _Log(threading.Thread):
    """Reads a server's output to its end, so that the server never blocks on it."""

    def __init__(self, child: subprocess.Popen[str]) -> None:
        super().__init__(daemon=True)
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._child = child
        self._port: int | None = None
        self._settled = threading.Event()
        self.start()

    def run(self) -> None:
        for line in self._child.stdout or ():
            self.lines.append(line)
            if listening := _LISTENING.search(line):
                self._port = int(listening[1])
                self._settled.set()
        self._settled.set()

    def wait_for_port(self) -> int | None:
        """None if the server ended first."""
        self._settled.wait()
        return self._port
