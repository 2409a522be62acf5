"""The commands that inspect or cancel a run: status, top, report, logs, stacks and cancel."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from launchpad.schedulers.scheduler import open_run
from launchpad.text import should_use_color, strip_control_codes
lazy from launchpad.record.formatting import format_report, format_status
lazy from launchpad.record.line_splitter import strip_colour
lazy from launchpad.redaction import redact_data
lazy from launchpad.views.html_page import write_page
lazy from launchpad.views.top_status import build_top_status
lazy from launchpad.views.top_terminal import show_top

RunArgument = Annotated[
    str | None, typer.Argument(help="A run's id or directory. Default: the latest run.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def status(run: RunArgument = None, as_json: JsonOption = False) -> None:
    """Show the state of a run.

    \b
      launchpad status
      launchpad status runs/ --json
    """
    run_report = open_run(run).read_redacted_report()
    _print_text(json.dumps(run_report, indent=2) if as_json else format_status(run_report))


def top(
    run: RunArgument = None,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as when piped.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Monitor a run's ranks: step rate, source location, memory and stalls.

    Similar ranks share a row, and outliers are listed first. Keys: q quits, a lists all
    ranks, and the arrows scroll.

    \b
      launchpad top
      launchpad top runs/ --once
    """
    handle = open_run(run)
    if as_json:
        _print_text(
            json.dumps(build_top_status(handle.read_redacted_report(), time.time()), indent=2)
        )
    else:
        show_top(handle.read_redacted_report, handle.poll_interval_s, once=once)


def report(
    run: RunArgument = None,
    as_json: JsonOption = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one page with charts and stacks, and no secrets."),
    ] = None,
) -> None:
    """Show each attempt of a run, where its time went, and how often it should save.

    \b
      launchpad report
      launchpad report runs/ --json
      launchpad report --html report.html
    """
    handle = open_run(run)
    run_report = handle.read_redacted_report()
    if html := html and Path(os.path.expanduser(html)):
        write_page(html, run_report, handle.get_details)
        print(strip_control_codes(f"launchpad: wrote {html}"), file=sys.stderr)
    if as_json or not html:
        _print_text(json.dumps(run_report, indent=2) if as_json else format_report(run_report))


def logs(
    run: RunArgument = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's output.")] = None,
    attempt: Annotated[int | None, typer.Option(min=0, help="Only this attempt's.")] = None,
    tail: Annotated[int | None, typer.Option("--tail", "-n", min=0, help="The last lines.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print a run's output.

    \b
      launchpad logs -f
      launchpad logs --rank 3 --attempt 0 -n 50
    """
    uses_color = not as_json and should_use_color(sys.stdout.isatty())
    for block in open_run(run).read_logs(rank, attempt, follow, tail):
        if not uses_color:
            block = strip_colour(block)
        if as_json:
            block = "".join(json.dumps({"line": line}) + "\n" for line in block.split("\n")[:-1])
        sys.stdout.buffer.write(block.encode(errors="replace"))
        sys.stdout.buffer.flush()


def stacks(run: RunArgument = None, as_json: JsonOption = False) -> None:
    """Print the current stack of each rank of a running job.

    \b
      launchpad stacks
      launchpad stacks runs/ --json
    """
    stack_dump = redact_data(open_run(run).dump_stacks())
    _print_text(json.dumps(stack_dump, indent=2) if as_json else stack_dump["stacks"].rstrip())


def cancel(
    run: RunArgument = None,
    now: Annotated[bool, typer.Option("--now", help="Kill the ranks at once.")] = False,
) -> None:
    """Stop a run, and wait until its ranks have exited. `launchpad resume` can continue it.

    \b
      launchpad cancel
      launchpad cancel runs/ --now
    """
    handle = open_run(run)
    print(f"run {handle.run_directory.id}: {handle.cancel(now)}")


def _print_text(text: str) -> None:
    """Print `text`, which may contain a path that is not valid UTF-8."""
    sys.stdout.buffer.write(strip_control_codes(f"{text}\n").encode(errors="replace"))
    sys.stdout.buffer.flush()


def register(app: typer.Typer) -> None:
    for command in (status, top, report, logs, stacks, cancel):
        app.command()(command)
