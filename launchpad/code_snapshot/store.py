"""Manages the files of a run's code snapshots, and finds the current generation.

Each submission and each `launchpad resume` begins a new generation, which has its own snapshot.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launchpad.code_snapshot.archive import compute_digest
from launchpad.code_snapshot.changes import (
    Changes,
    compare_with_working_tree,
    limit_changes,
)
from launchpad.code_snapshot.git import read_git_state
from launchpad.code_snapshot.snapshot import CodeSnapshot, load_files, load_snapshot
from launchpad.errors import LaunchpadError
from launchpad.record.formatting import format_changes, format_names
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.serialization import encode_record
from launchpad.spec.job import JobSpec

DIRECTORY_NAME = "code-snapshot"
EVENT_TYPE = "code-snapshot"


@dataclass(frozen=True)
class Generation:
    number: int = 0
    has_started: bool = False  # an attempt has run its code
    event: Event | None = None  # the fields of its `code-snapshot` event, once recorded


@dataclass(frozen=True)
class CodeVersion:
    """The code that an attempt runs."""

    generation: int = 0
    is_restoring: bool = False  # if not, the attempt reads the working tree


def find_generation(events: Iterable[Event]) -> Generation:
    generation, has_started, code_event = 0, False, None
    for event in events:
        kind = event["type"]
        if kind == "submitted" or (kind == "run-resumed" and event.get("by_hand")):
            generation, has_started, code_event = generation + 1, False, event.get("code")
        has_started |= kind == "attempt-started"
        code_event = event if kind == EVENT_TYPE else code_event
    return Generation(generation, has_started, code_event)


def read_generation(run_directory: RunDirectory) -> Generation:
    has_events = run_directory.event_log.exists()
    return find_generation(run_directory.read_events() if has_events else ())


class SnapshotStore:
    """The files of one generation. Nodes with the same working directory and script share them."""

    def __init__(self, run_directory: RunDirectory, spec: JobSpec, generation: int) -> None:
        self._root = run_directory.path.absolute() / DIRECTORY_NAME
        self._generation = generation
        self.directory = self._root / str(generation)
        self._key = compute_digest(os.fsencode(f"{spec.cwd.resolve()}\0{spec.script}"))[:8]
        self.manifest_path = self.directory / f"{self._key}.json"
        self.marker_directory = self.directory / "written"

    def get_node_manifest_path(self, node: int) -> Path:
        """The manifest lists files that the node loaded and the shared snapshot lacks."""
        return self.directory / f"{self._key}-node-{node}.json"

    def create_directories(self) -> None:
        for directory in (self._root, self.directory, self.marker_directory):
            directory.mkdir(mode=0o700, exist_ok=True)

    def claim(self) -> bool:
        """Return whether this caller is the first, which takes the snapshot for all nodes."""
        try:
            self.manifest_path.with_suffix(".lock").touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            return False
        return True

    def release_claim(self) -> None:
        with suppress(OSError):
            self.manifest_path.with_suffix(".lock").unlink()

    def mark_used_by_leader(self) -> None:
        with suppress(OSError):
            self.create_directories()
            self.manifest_path.with_suffix(".leader").touch(mode=0o600)

    def is_used_by_leader(self) -> bool:
        """Return whether the leader uses these files, and reports their changes for all nodes."""
        return os.path.exists(self.manifest_path.with_suffix(".leader"))

    def read_marked_names(self) -> set[str]:
        """Return the marker names of all attempts, with the attempt number replaced by 0."""
        with suppress(OSError):
            return {f"{name.partition('-')[0]}-0" for name in os.listdir(self.marker_directory)}
        return set()

    def load_previous_snapshot(self) -> CodeSnapshot | None:
        for generation in reversed(range(self._generation)):
            with suppress(LaunchpadError):
                directory = self._root / str(generation)
                if snapshot := load_snapshot(directory / self.manifest_path.name):
                    snapshot.files |= load_files(directory / self.get_node_manifest_path(0).name)
                    return snapshot
        return None

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def build_event(snapshot: CodeSnapshot, changes: Changes | None) -> dict[str, Any]:
    """Return the fields of a `code-snapshot` event. `changes` is None for a run's first one."""
    git_state = read_git_state(Path(snapshot.project), snapshot.files)
    recorded_changes = changes and limit_changes(changes)
    return {**snapshot.summarize(), **encode_record(git_state), "changes": recorded_changes}


def build_git_event(project: Path, files: Iterable[str] = ()) -> dict[str, Any]:
    """Return the fields of a `code-snapshot` event for a run that has no snapshot."""
    return {"project": str(project), **encode_record(read_git_state(project, files))}


def find_changes_since(previous: CodeSnapshot) -> Changes:
    return {
        path: kind
        for path, kind in compare_with_working_tree(previous).changes.items()
        if not (kind == "deleted" and previous.files[path].is_generated)  # a temporary module
    }


def compare_generations(previous: CodeSnapshot | None, snapshot: CodeSnapshot) -> Changes | None:
    if previous is None:
        return None
    changes = find_changes_since(previous)
    # A new configuration file is usually the run's own output.
    new_paths = snapshot.files.keys() - previous.files.keys()
    changes |= {path: "added" for path in new_paths if path.endswith((".py", ".sh"))}
    return {snapshot.get_name(path): kind for path, kind in changes.items()}


def format_resume_message(changes: Changes) -> str:
    if not changes:
        return "resuming with the current code, which is unchanged"
    return f"resuming with the current code, which has changed: {format_changes(changes)}"


def format_withheld_message(names: list[str]) -> str:
    return f"not stored in the code snapshot, as secrets: {format_names(names)}"
