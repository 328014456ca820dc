"""The entry point: gathers the commands, and turns failures into one message and an exit status."""

import importlib
import io
import os
import pkgutil
import shlex
import signal
import sys
import traceback
from collections import Counter
from types import FrameType
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from harness import cli, process
from harness.build import identity
from harness.console import note
from harness.errors import HarnessError, Interrupted, UserError
from harness.redact import redacted
from harness.source import series

_INTERRUPTED = 128 + signal.SIGINT
# The options that say what to work on.
_SUBJECTS = {"against", "arch", "changed", "checks", "model", "only", "rows", "text"}


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes the argument at fault, which may be a URL with a password."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Typer would exit with 1.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except Exception as error:  # Typer's versions differ in the class.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redacted(message)
            raise

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Of an option that takes one value, Typer keeps the last in silence. That suits a setting, not a subject."""
        _, command, rest = found = super().resolve_command(ctx, args)
        if command and not isinstance(command, TyperGroup):
            parser = command.make_parser(command.context_class(command, parent=ctx, resilient_parsing=True))
            for option, count in Counter(parser.parse_args(list(rest))[2]).items():
                if count > 1 and option.name in _SUBJECTS and not option.multiple:
                    raise UserError(
                        f"{option.opts[0]} takes one value, and was given {count}. Run the command once for each."
                    )
        return found


def _version(asked: bool) -> None:
    if asked:
        print(identity.summary(series.load()))
        raise typer.Exit


def create_app() -> typer.Typer:
    """The `harness` command with all its subcommands."""
    app = typer.Typer(
        cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def harness(
        version: bool = typer.Option(False, "--version", callback=_version, is_eager=True, help="Show the version."),
    ) -> None:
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
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # A path is printed as it is, UTF-8 or not.
    try:
        create_app()(args, prog_name="harness")
    except Interrupted as stop:
        named = any(word.startswith(("-o", "--output")) for word in args)
        again = [
            "harness",
            *args,
            *([] if "--resume" in args else ["--resume"]),
            *([] if named else ["-o", str(stop.result)]),
        ]
        note(f"interrupted. Finished work is in {stop.result}. To go on: {shlex.join(again)}")
        sys.exit(_INTERRUPTED)
    except HarnessError as error:
        note(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(UserError.exit_status)
    except Exception as error:  # Python would exit with 1, which means a regression.
        place = traceback.extract_tb(error.__traceback__)[-1]
        note(f"error: the harness failed with {error!r} at {place.filename}:{place.lineno}. Please report this.")
        sys.exit(UserError.exit_status)
    except (KeyboardInterrupt, SystemExit) as ending:
        # Once the commands have loaded, Typer turns the first into the second.
        if isinstance(ending, SystemExit) and ending.code != _INTERRUPTED:
            raise
        note("interrupted. Finished work is kept; run the same command to go on.")
        sys.exit(_INTERRUPTED)
