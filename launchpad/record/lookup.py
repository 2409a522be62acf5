"""Creates run directories, indexes them, and resolves a RUN argument to one."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
lazy import shutil

from launchpad.errors import LaunchpadError
from launchpad.record.run_directory import RunDirectory

DEFAULT_RUN_DIR = ".launchpad"


def get_index_directory() -> Path:
    """Return the directory of symlinks to the user's runs, through which ids resolve anywhere."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "launchpad", "runs").absolute()


def generate_run_id() -> str:
    """Ids sort by time, to the millisecond; a random suffix separates simultaneous runs."""
    now = time.time()
    started = time.strftime("%Y%m%d-%H%M%S", time.localtime(now))
    return f"{started}-{int(now % 1 * 1000):03}{os.urandom(2).hex()}"


def create_run(run_dir: Path | None) -> RunDirectory:
    name = generate_run_id()
    error_message = ""
    for parent in (
        [run_dir] if run_dir else [Path(DEFAULT_RUN_DIR).absolute(), get_index_directory()]
    ):
        run_directory = RunDirectory(parent / name)
        try:
            run_directory.path.mkdir(mode=0o700, parents=True)
        except OSError as error:
            error_message = (
                error_message or f"cannot create a run directory in {parent}: {error.strerror}"
            )
            continue
        register_run(run_directory)
        return run_directory
    raise LaunchpadError(error_message, fix="pass a writable directory as --run-dir")


def register_run(run_directory: RunDirectory) -> None:
    """Add the run to the index, and exclude the default parent directory from git."""
    with suppress(OSError):
        if run_directory.path.parent.name == DEFAULT_RUN_DIR:
            (run_directory.path.parent / ".gitignore").write_text("*\n")
    with suppress(OSError):
        get_index_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        (get_index_directory() / run_directory.id).symlink_to(run_directory.path)


def discard_run(run_directory: RunDirectory) -> None:
    """Undo `create_run` for a job that could not be submitted."""
    shutil.rmtree(run_directory.path, ignore_errors=True)
    with suppress(OSError):
        (get_index_directory() / run_directory.id).unlink()


def list_runs_in(*parents: Path, follow_links: bool = True) -> list[RunDirectory]:
    """List runs, newest first. Links in the index are followed regardless of `follow_links`."""
    return list(_iterate_runs(parents, follow_links, ""))


def iterate_known_runs(prefix: str = "", *, follow_links: bool = True) -> Iterator[RunDirectory]:
    """Yield runs, newest first. Directories are accessed lazily, because they may be on NFS."""
    return _iterate_runs((get_index_directory(), Path(DEFAULT_RUN_DIR)), follow_links, prefix)


def _iterate_runs(
    parents: Sequence[Path], follow_links: bool, prefix: str
) -> Iterator[RunDirectory]:
    locations: dict[str, list[tuple[Path, bool]]] = {}
    for parent in map(Path.absolute, reversed(parents)):
        should_follow = follow_links or parent == get_index_directory()
        with suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                if entry.name.startswith(prefix):
                    is_link = should_follow and entry.is_symlink()
                    locations.setdefault(entry.name, []).append((parent, is_link))
    for name in sorted(locations, reverse=True):
        for parent, is_link in locations[name]:
            with suppress(OSError):
                path = parent / (os.readlink(parent / name) if is_link else name)
                if os.path.isfile(f"{path}/events.jsonl"):
                    yield RunDirectory(path)
                    break


def find_run(run: str | None) -> RunDirectory:
    """Resolve a run id, a run directory or a --run-dir.

    For None, return the latest run started in the working directory, or else the latest run.
    """
    if run is None:
        if latest_run := next(filter(is_started_in_cwd, iterate_known_runs()), None) or next(
            iterate_known_runs(), None
        ):
            return latest_run
        raise LaunchpadError("there is no run yet", fix="start one: launchpad run train.py")
    if os.path.isdir(run):
        path = Path(run).resolve()
        if not os.access(path, os.X_OK) or RunDirectory(path).event_log.exists():
            return RunDirectory(path)
        if contained_runs := list_runs_in(path, path / DEFAULT_RUN_DIR):
            return contained_runs[0]
    for run_directory in iterate_known_runs(run):
        if run_directory.id == run:
            return run_directory
    recent_ids = ", ".join(run_directory.id for run_directory in islice(iterate_known_runs(), 3))
    latest = f"; the latest are {recent_ids}" if recent_ids else ""
    raise LaunchpadError(
        f"there is no run {run!r}", fix=f"pass a run id or a run directory{latest}"
    )


def is_started_in_cwd(run_directory: RunDirectory) -> bool:
    if run_directory.path.parent == Path(DEFAULT_RUN_DIR).absolute():
        return True
    with suppress(LaunchpadError):
        return bool(next(run_directory.read_events(), {}).get("spec", {}).get("cwd") == os.getcwd())
    return False
