"""Looks up a script's peak RAM usage in the records of its earlier runs."""

from contextlib import suppress
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.record.lookup import DEFAULT_RUN_DIR, list_runs_in

_MAX_RUNS_READ = 10


def find_peak_ram_per_rank(script: str, cwd: Path, run_dir: Path | None) -> int | None:
    """Return the largest per-rank peak, in bytes, of the script's latest run that has one."""
    for run_directory in list_runs_in(run_dir or cwd / DEFAULT_RUN_DIR)[:_MAX_RUNS_READ]:
        with suppress(LaunchpadError):
            events = run_directory.read_events()
            spec = next(events, {}).get("spec", {})
            if (spec.get("script"), spec.get("cwd")) != (script, str(cwd)):
                continue
            if peak := max((event.get("peak_ram_bytes") or 0 for event in events), default=0):
                return peak
    return None
