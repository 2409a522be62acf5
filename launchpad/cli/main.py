"""The Typer application, and the single handler that prints a `LaunchpadError`.

The command modules use lazy imports to keep startup fast.
"""

import io
import os
import sys
from typing import Annotated

import typer

from launchpad import __version__
from launchpad.cli import checkpoint, clean, diagnose, doctor, pod, run, runs, setup, submit
from launchpad.cli.redact_argv import redact_notify_urls
from launchpad.errors import ExitCode, LaunchpadError
from launchpad.text import strip_control_codes
lazy from launchpad.redaction import redact_text

_EXAMPLES = """\b
Examples:
  launchpad run train.py --gpus 4
  launchpad status
  launchpad run --help
"""

app = typer.Typer(
    help="Run PyTorch training, diagnose its failures, and resume it from its last checkpoint.",
    epilog=_EXAMPLES,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"launchpad {__version__}")
        raise typer.Exit


@app.callback()
def _handle_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise LaunchpadError(
            "the working directory has been deleted",
            fix='change to another directory, or run: cd "$PWD"',
        ) from None


for _command_module in (run, submit, runs, checkpoint, doctor, diagnose, clean, setup, pod):
    _command_module.register(app)


def main() -> None:
    redact_notify_urls()
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # paths and logs may not be encodable in the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="launchpad")
    except LaunchpadError as error:
        message = strip_control_codes(f"launchpad: {error}\n  fix: {error.fix}")
        print(redact_text(message), file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        sys.exit(ExitCode.FAILED)
