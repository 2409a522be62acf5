"""`launchpad diagnose`: finds the root cause of a failure in a job's log files."""

import json
import os
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from launchpad.errors import LaunchpadError
lazy from launchpad.diagnosis.catalogue import load_catalogue
lazy from launchpad.diagnosis.formatting import format_diagnosis
lazy from launchpad.diagnosis.log_diagnosis import diagnose_files
lazy from launchpad.diagnosis.log_files import STDIN, find_logs, read_blocks
lazy from launchpad.redaction import get_redactor

_MAX_HEADER_FILES = 8
_HEADER_BYTES = 64 * 1024


def register(app: typer.Typer) -> None:
    app.command()(diagnose)


def diagnose(
    logs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="LOG...", help="Files, .gz files or directories of one job, or - for stdin."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    extra_causes: Annotated[
        Path | None, typer.Option(help="A file of additional failure causes.")
    ] = None,
) -> None:
    """Diagnose a failed job from its logs. It need not have run under launchpad.

    \b
    Examples:
      launchpad diagnose slurm-4242.out
      launchpad diagnose logs/ --json
      kubectl logs -l job-name=train --prefix --tail=-1 | launchpad diagnose
    """
    if not logs and (sys.stdin is None or sys.stdin.isatty()):
        raise LaunchpadError("no log was given", fix="launchpad diagnose LOG, or pipe one in")
    extra_causes = extra_causes and Path(os.path.expanduser(extra_causes))
    _register_log_secrets(logs or [])
    diagnosis = diagnose_files(logs or [STDIN], load_catalogue(extra_causes))
    typer.echo(
        json.dumps(diagnosis.to_json(), indent=2) if as_json else format_diagnosis(diagnosis)
    )


def _register_log_secrets(logs: list[Path]) -> None:
    """A log often begins with the command or configuration that names the job's secrets."""
    regular_files = filter(Path.is_file, find_logs(logs))  # a pipe can be read only once
    for path in islice(regular_files, _MAX_HEADER_FILES):
        header = next(read_blocks(path), b"")[:_HEADER_BYTES]
        get_redactor().add_named_values([header.decode(errors="replace")])
