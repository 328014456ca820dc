"""A real llama-server on loopback, and the requests that time it.

A request holds a prompt of 8 tokens for each slot, and sets ignore_eos, which is a logit bias. The prompt cache and
context checkpoints are off.
"""

import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from harness import process
from harness.build.builds import Build
from harness.errors import CheckFailed
from harness.measure.suites import Serving

PROGRAM = "llama-server"

_HOST = "127.0.0.1"
_LISTENING = re.compile(rf"listening on http://{re.escape(_HOST)}:(\d+)")
_PROMPT_TOKENS = 8
_CONTEXT_STEP = 256
_KEPT_LINES = 100
_EXIT_SECONDS = 2


@dataclass(frozen=True)
class Server:
    client: httpx.Client
    slots: int

    def complete(self, request: Mapping[str, object]) -> list[dict[str, Any]]:
        """The answer for each prompt of a request."""
        response = self.client.post("/completion", json=request)
        if not response.is_success:
            raise CheckFailed(f"{PROGRAM} answered with status {response.status_code}: {response.text}")
        answer = response.json()
        return answer if isinstance(answer, list) else [answer]

    def generate(self, serving: Serving, tokens: int) -> float:
        """Nanoseconds a token, over all slots. One request holds all prompts, so that the slots start together."""
        prompts = [[1 + slot + place for place in range(_PROMPT_TOKENS)] for slot in range(self.slots)]
        fixed = {"prompt": prompts, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
        request = {"seed": 1, **dict(serving.request), **fixed, "response_fields": ["tokens_predicted"]}
        start = time.perf_counter_ns()
        answers = self.complete(request)
        elapsed = time.perf_counter_ns() - start
        if (counts := [answer.get("tokens_predicted") for answer in answers]) != [tokens] * self.slots:
            raise CheckFailed(f"{PROGRAM} generated {counts} tokens in its slots, not {tokens} in each of {self.slots}")
        return elapsed / (tokens * self.slots)


def command(build: Build, model: Path, slots: int, tokens: int, serving: Serving) -> list[str | Path]:
    context = _CONTEXT_STEP * (1 + (_PROMPT_TOKENS + tokens) // _CONTEXT_STEP)
    return [
        build.bin / PROGRAM,
        *("-m", model, "-dev", "CUDA0" if build.cuda else "none", "-ngl", "all", "-fit", "off", "-fa", "on"),
        *("-np", str(slots), "-c", str(slots * context), "--cache-ram", "0", "--ctx-checkpoints", "0"),
        *(["-bs"] if serving.backend_sampling else []),
    ]


@contextmanager
def running(cmd: process.Command, slots: int, env: Mapping[str, str], timeout: float) -> Iterator[Server]:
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
                    yield Server(client, slots)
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
