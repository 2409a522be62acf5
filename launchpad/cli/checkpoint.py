"""`launchpad checkpoint`: requests a checkpoint from a running job, and waits for it."""

import time
from typing import Annotated, Any

import typer

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.text import strip_control_codes
lazy from launchpad.record.commands import format_run_command
lazy from launchpad.schedulers.scheduler import open_run
lazy from launchpad.units import parse_duration

_POLL_INTERVAL_S = 0.05


def register(app: typer.Typer) -> None:
    app.command()(checkpoint)


def checkpoint(
    run: Annotated[
        str | None, typer.Argument(help="A run's id or directory. Default: the latest run.")
    ] = None,
    timeout: Annotated[str, typer.Option(help="How long to wait for the save.")] = "10m",
) -> None:
    """Request a checkpoint from a running job, and wait until it is complete.

    Lightning and HF Trainer need no setup. Any other script must save on a signal, and have been
    started with --save-signal.

    \b
    Examples:
      launchpad checkpoint
      launchpad checkpoint RUN --timeout 30m
    """
    try:
        deadline = time.monotonic() + parse_duration(timeout)
    except ValueError as error:
        raise LaunchpadError(f"--timeout {timeout}: {error}", fix="try --timeout 10m") from None
    handle = open_run(run)
    if (message := handle.request_checkpoint(timeout)) is not None:
        print(strip_control_codes(message))
        return
    run_directory = handle.run_directory
    event_count = len(list(run_directory.read_events()))
    run_directory.send_request("checkpoint")
    while True:
        is_live = run_directory.is_live()
        if save_event := _find_requested_checkpoint(
            list(run_directory.read_events())[event_count:]
        ):
            step = "" if save_event["step"] is None else f" at step {save_event['step']}"
            print(strip_control_codes(f"saved {save_event['path']}{step}"))
            return
        if not is_live:
            report_command = format_run_command("report", run_directory)
            raise _create_error("the run ended before it saved", f"see `{report_command}`")
        if time.monotonic() > deadline:
            raise _create_error(
                f"no checkpoint was saved within {timeout}",
                "the request is still pending; wait longer with --timeout, "
                f"or see `{format_run_command('status', run_directory)}`",
            )
        time.sleep(_POLL_INTERVAL_S)


def _find_requested_checkpoint(events: list[dict[str, Any]]) -> dict[str, Any] | None:
    is_requested = False
    for event in events:
        if event["type"] == "save-requested":
            is_requested = True
            if not event["possible"]:
                raise _create_error(
                    "this job cannot be asked to save: it is not inside Lightning's fit or "
                    "HF Trainer's train, and has no --save-signal",
                    "have the script save on a signal, and start it with --save-signal USR1",
                )
        elif event["type"] == "checkpoint" and is_requested:
            return event
    return None


def _create_error(message: str, fix: str) -> Exception:
    error = LaunchpadError(message, fix=fix)
    error.exit_code = ExitCode.FAILED
    return error
