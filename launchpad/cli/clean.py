"""`launchpad clean`: removes the records of old runs."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from launchpad.errors import ExitCode, LaunchpadError
from launchpad.record.lookup import find_run, is_started_in_cwd, iterate_known_runs, list_runs_in
from launchpad.record.run_directory import RunDirectory
from launchpad.text import strip_control_codes
from launchpad.units import format_size, parse_duration, pluralize
lazy from launchpad.record.cleanup import (
    CleanupResult,
    get_last_write_time,
    list_dangling_links,
    plan_cleanup,
    remove_record,
)
lazy from launchpad.schedulers.scheduler import open_run

_DEFAULT_AGE = "30d"
_MAX_NAMES_SHOWN = 3


def register(app: typer.Typer) -> None:
    app.command()(clean)


def clean(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Default: runs started in this directory."),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Minimum age. Default: 30d, or 0 for a named RUN."),
    ] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The runs that are recorded there.")
    ] = None,
    all_runs: Annotated[bool, typer.Option("--all", help="Your runs from any directory.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove; default is a dry run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Remove the logs and records of old runs. Without --yes, this is a dry run.

    Checkpoints, other files that launchpad did not write, and queued or running runs are kept.
    A run whose record was removed cannot be resumed with `launchpad resume`.

    \b
    Examples:
      launchpad clean
      launchpad clean --older-than 7d --all --yes
      launchpad clean 20270102-160455-120f3a1 --yes
    """
    age = older_than or ("0" if runs else _DEFAULT_AGE)
    try:
        cutoff = time.time() - parse_duration(age)
    except ValueError as error:
        raise LaunchpadError(f"--older-than {age}: {error}", fix="try --older-than 7d") from None
    if age.strip().replace(".", "").isdecimal() and float(age):
        raise LaunchpadError(f"--older-than {age} needs a unit", fix=f"for days, write {age}d")
    run_directories = _select_runs(
        runs or [], run_dir and Path(os.path.expanduser(run_dir)), all_runs
    )
    old_runs = [
        (run_directory, written_at)
        for run_directory in reversed(run_directories)
        if (written_at := get_last_write_time(run_directory)) <= cutoff
    ]
    results, links = (
        [_clean_run(run_directory, written_at, yes) for run_directory, written_at in old_runs],
        list_dangling_links(),
    )
    for link in links if yes else ():
        with suppress(OSError):
            link.unlink()
    if as_json:
        summary = {"removed": yes, "runs": results, "dangling_links": list(map(str, links))}
        print(json.dumps(summary, indent=2))
    else:
        print(
            strip_control_codes(
                _format_summary(results, len(links), len(run_directories) - len(old_runs), age, yes)
            )
        )
    if any(result["failed"] for result in results):
        raise typer.Exit(ExitCode.FAILED)


def _select_runs(runs: list[str], run_dir: Path | None, all_runs: bool) -> list[RunDirectory]:
    if bool(runs) + bool(run_dir) + all_runs > 1:
        raise LaunchpadError("RUN, --run-dir and --all each choose the runs", fix="give only one")
    if run_dir and not run_dir.is_dir():
        raise LaunchpadError(f"there is no directory {run_dir}", fix="check --run-dir")
    if run_dir:
        return list_runs_in(run_dir, follow_links=False)
    if runs:
        return list(dict.fromkeys(map(_find_named_run, reversed(runs))))
    return [
        run_directory
        for run_directory in iterate_known_runs(follow_links=False)
        if all_runs or is_started_in_cwd(run_directory)
    ]


def _find_named_run(run: str) -> RunDirectory:
    if not Path(run).is_dir():
        matches = (
            run_directory
            for run_directory in iterate_known_runs(run, follow_links=False)
            if run_directory.id == run
        )
        return next(matches, None) or find_run(run)
    run_directory = RunDirectory(Path(run).absolute())
    if not run_directory.event_log.exists():
        raise LaunchpadError(
            f"{run} is not a run directory", fix="for the runs in it, use --run-dir"
        )
    return (
        run_directory
        if run_directory.path.is_symlink()
        else RunDirectory(run_directory.path.resolve())
    )


def _clean_run(run_directory: RunDirectory, written_at: float, remove: bool) -> dict[str, Any]:
    cleanup, has_failed = CleanupResult(), False
    try:
        if not (skip_reason := _get_skip_reason(run_directory)):
            cleanup = (
                remove_record(run_directory, written_at) if remove else plan_cleanup(run_directory)
            )
    except BlockingIOError:
        skip_reason = "it has just been resumed"
    except OSError as error:
        skip_reason, has_failed = f"{error.filename}: {error.strerror}", True
    return {
        "id": run_directory.id,
        "folder": str(run_directory.path),
        "spared": skip_reason,
        "failed": has_failed,
        "bytes": cleanup.size_bytes,
        "kept": cleanup.retained_paths,
    }


def _get_skip_reason(run_directory: RunDirectory) -> str | None:
    if run_directory.path.is_symlink():
        return "it is a link"
    try:
        first_event = next(run_directory.read_events(), {})
        if "format" not in first_event:  # other programs have an events.jsonl too
            return "it is not a record of launchpad's"
        return None if open_run(str(run_directory.path)).has_ended() else "it is queued or running"
    except LaunchpadError as error:
        return f"cannot determine whether it has ended: {error}"


def _format_summary(
    results: list[dict[str, Any]], link_count: int, newer_count: int, age: str, has_removed: bool
) -> str:
    verb, lines = "removed" if has_removed else "would remove", []
    for result in results:
        if result["spared"]:
            lines.append(f"keeping {result['folder']}: {result['spared']}")
            continue
        lines.append(f"{verb} {result['folder']} ({format_size(result['bytes'])})")
        if retained_paths := result["kept"]:
            omitted_count = len(retained_paths) - _MAX_NAMES_SHOWN
            names = ", ".join(retained_paths[:_MAX_NAMES_SHOWN]) + f" and {omitted_count} more" * (
                omitted_count > 0
            )
            lines.append(f"  but not what launchpad did not write: {names}")
    removed_sizes = [result["bytes"] for result in results if not result["spared"]]
    parts = [
        f"{pluralize(len(removed_sizes), 'record')} ({format_size(sum(removed_sizes))})"
    ] * bool(removed_sizes)
    parts += [f"{pluralize(link_count, 'link')} to deleted directories"] * bool(link_count)
    total = f"{verb} {' and '.join(parts)}" if parts else "nothing to remove"
    total += f"; keeping {pluralize(newer_count, 'run')} newer than {age}" * bool(newer_count)
    return "\n".join([*lines, total + "; add --yes to do it" * bool(parts and not has_removed)])
