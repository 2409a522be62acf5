"""Formats suggested commands, so that they act on the right run when pasted into a shell."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launchpad.record.lookup import get_index_directory
from launchpad.record.run_directory import RunDirectory
lazy from launchpad.redaction import redact_arguments


def format_run_command(command: str, run_directory: RunDirectory, *arguments: str) -> str:
    """`command` may include options: `logs -f`."""
    return shlex.join(["launchpad", *command.split(), _get_run_argument(run_directory), *arguments])


def format_report_command(command: str, report: Mapping[str, Any]) -> str:
    """For the run that `report` describes. A Kubernetes run's `folder` is a path in its pods."""
    if (report.get("scheduler") or {}).get("name") == "k8s":
        return f"launchpad {command} {shlex.quote(report['id'])}"
    return format_run_command(command, RunDirectory(Path(report["folder"])))


def format_resume_command(run_directory: RunDirectory, script_arguments: Sequence[str]) -> str:
    """Includes the script's arguments if one holds a secret, which the record does not keep."""
    redacted = redact_arguments(script_arguments)
    if redacted == list(script_arguments):
        return format_run_command("resume", run_directory)
    return format_run_command("resume", run_directory, "--", *redacted)


def _get_run_argument(run_directory: RunDirectory) -> str:
    """The id, unless the index lacks it, or maps it to another directory of the same name."""
    run_id, path = run_directory.id, os.path.realpath(run_directory.path)
    is_indexed = os.path.realpath(get_index_directory() / run_id) == path
    return run_id if is_indexed and run_id[:1].isalnum() and not os.path.isdir(run_id) else path
