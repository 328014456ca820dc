"""Child processes that never outlive the harness."""

import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from harness.errors import CheckFailed, UserError
from harness.redact import redacted

Command = Sequence[str | Path]

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_GRACE_SECONDS = 5
_QUOTED_LINES = 12
_running: set[subprocess.Popen[str]] = set()
_watchdog_guard = threading.Lock()


class TimedOut(CheckFailed):
    """A child ran past its time limit, and was stopped."""


def _signal_group(child: subprocess.Popen[str], number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def _stop(child: subprocess.Popen[str]) -> None:
    # SIGTERM comes first, because Ninja keeps each compiler in a group of its own and has to pass the signal on.
    try:
        _signal_group(child, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
    finally:
        _signal_group(child, signal.SIGKILL)
        child.wait()


@cache
def _watchdog() -> int:
    """A pipe to a process that stops the groups of its last line once the pipe closes, as it does after SIGKILL."""
    script = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -s TERM -- $groups'
    reader, writer = os.pipe()
    streams = [
        (os.POSIX_SPAWN_DUP2, reader, 0),
        *((os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)),
    ]
    os.posix_spawn("/bin/sh", ["sh", "-c", script], {}, file_actions=streams, setsid=True)
    os.close(reader)
    return writer


def _tell_watchdog() -> None:
    with _watchdog_guard, suppress(BrokenPipeError):
        os.write(_watchdog(), " ".join(f"-{child.pid}" for child in list(_running)).encode() + b"\n")


def terminate_all() -> None:
    """Ask every child to end, including those that other threads wait for. Safe in a signal handler."""
    for child in list(_running):
        _signal_group(child, signal.SIGTERM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end of a short step that must not be left half done."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread is ever interrupted.
        yield
        return
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in INTERRUPTS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def spawn(
    cmd: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: int = subprocess.DEVNULL,
    stderr: int = subprocess.PIPE,
) -> Iterator[subprocess.Popen[str]]:
    """Start `cmd` in a process group of its own, which is stopped when the block ends."""
    try:
        child = subprocess.Popen(
            [str(word) for word in cmd],
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise UserError(f"cannot run {cmd[0]}: {error.strerror}. `harness doctor` lists what is missing.") from None
    with child:
        try:
            _running.add(child)
            _tell_watchdog()
            yield child
        finally:
            _running.discard(child)
            _stop(child)
            _tell_watchdog()


def run(
    cmd: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    input: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `cmd` to its end and capture its output. The caller judges the exit status."""
    with spawn(cmd, env=env, cwd=cwd, stdin=subprocess.DEVNULL if input is None else subprocess.PIPE) as child:
        try:
            stdout, stderr = child.communicate(input, timeout)
        except subprocess.TimeoutExpired:
            command = shlex.join(map(str, cmd))
            raise TimedOut(f"stopped a command that was still running after {timeout:g} s: {command}") from None
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


def describe_failure(completed: subprocess.CompletedProcess[str]) -> str:
    """How a child ended, and the last lines that it printed."""
    status = completed.returncode
    ending = f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
    lines = redacted(completed.stderr.strip() or completed.stdout.strip()).splitlines()[-_QUOTED_LINES:]
    return "\n  ".join([f"{Path(completed.args[0]).name} {ending}{':' if lines else ''}", *lines])


def output(cmd: Command, purpose: str, *, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """The stdout of a command that has to succeed. `purpose` completes the words "could not"."""
    completed = run(cmd, env=env, cwd=cwd)
    if completed.returncode != 0:
        raise UserError(f"could not {purpose}: {describe_failure(completed)}")
    return completed.stdout
