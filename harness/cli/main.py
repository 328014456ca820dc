"""The entry point: gathers the commands, and turns failures into one message and an exit status."""

import importlib
import pkgutil
import signal
import sys
from types import FrameType
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from harness import cli, process
from harness.console import note
from harness.errors import HarnessError, UserError
from harness.redact import redacted

_INTERRUPTED = 128 + signal.SIGINT


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the argument at fault, which may be a URL with a password."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer's versions differ in the class.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redacted(message)
            raise


def create_app() -> typer.Typer:
    """The `harness` command with all its subcommands."""
    app = typer.Typer(
        cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def harness() -> None:
        """Apply, build, check and measure the ggml-kernels patches for llama.cpp."""

    for module in pkgutil.iter_modules(cli.__path__, f"{cli.__name__}."):
        if module.name != __name__:
            importlib.import_module(module.name).register(app)
    return app


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    process.terminate_all()
    raise KeyboardInterrupt


def main(args: list[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    for number in process.INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        create_app()(args, prog_name="harness")
    except HarnessError as error:
        note(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(UserError.exit_status)
    except (KeyboardInterrupt, SystemExit) as ending:
        # Once the commands have loaded, Typer turns the first into the second.
        if isinstance(ending, SystemExit) and ending.code != _INTERRUPTED:
            raise
        note("interrupted. Finished work is kept; run the same command to go on.")
        sys.exit(_INTERRUPTED)
