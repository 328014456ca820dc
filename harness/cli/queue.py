"""`harness queue`: the steps of the GPU workflow."""

import re
from pathlib import Path
from typing import Annotated

import typer

from harness.console import note
from harness.errors import UserError
from harness.queue import pulls, verdict
from harness.queue.github import Repository


def next_command() -> None:
    """Mark the next pull request as being measured, and print its number and commit."""
    repository = Repository.of_workflow()
    if entry := next(pulls.waiting(repository), None):
        pulls.start(repository, entry)
        print(f"number={entry.number}\ncommit={entry.commit}")
    else:
        note("no pull request is waiting")


def finish_command(
    number: Annotated[int, typer.Argument(min=1, help="The pull request, as `queue next` printed it.")],
    commit: Annotated[str, typer.Argument(help="Its commit, likewise.")],
    folder: Annotated[Path, typer.Argument(help="Holds the result files, in baseline/ and candidate/.")],
) -> None:
    """Judge a pull request's results, comment on it, and start the next run."""
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise UserError(f"{commit!r} is not a commit. Give the full hash that `harness queue next` printed.")
    repository, found = Repository.of_workflow(), verdict.judge(folder)
    pulls.finish(repository, pulls.Entry(number, commit), found)
    note(f"#{number} {'passed' if found.passed else 'failed'} the gate")


def register(app: typer.Typer) -> None:
    """Add the `queue` commands."""
    queue = typer.Typer(no_args_is_help=True, help="The steps of the GPU workflow on GitHub.")
    queue.command("next")(next_command)
    queue.command("finish")(finish_command)
    app.add_typer(queue, name="queue")
