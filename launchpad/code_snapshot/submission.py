"""Takes and records the code of a job that is submitted to a scheduler."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launchpad.code_snapshot import legacy, store
from launchpad.code_snapshot.changes import (
    compare_versions,
    compare_with_working_tree,
    limit_changes,
)
from launchpad.code_snapshot.project import find_project
from launchpad.code_snapshot.selection import SUBMIT_LIMITS
from launchpad.code_snapshot.snapshot import load_snapshot, save_snapshot, take_snapshot
from launchpad.errors import LaunchpadError
from launchpad.record.run_directory import RunDirectory, read_json_object
from launchpad.record.writer import write_private
from launchpad.spec.job import JobSpec
from launchpad.units import pluralize
lazy from launchpad.code_snapshot.bundle import Bundle


@dataclass(frozen=True)
class SubmittedCode:
    event: dict[str, Any]
    """The fields of a `code-snapshot` event, which the `submitted` event holds under `code`."""
    messages: list[str]


def snapshot_for_submission(spec: JobSpec, run_directory: RunDirectory) -> SubmittedCode:
    """Call this before the submission is recorded."""
    generation = store.read_generation(run_directory).number + 1
    snapshot_store = store.SnapshotStore(run_directory, spec, generation)
    snapshot_store.remove()  # left by a submission that failed
    messages: list[str] = []
    if not spec.code_snapshot:
        return SubmittedCode(store.build_git_event(find_project(spec)), messages)
    snapshot = take_snapshot(spec, SUBMIT_LIMITS)
    if snapshot.exceeded_limit:
        raise LaunchpadError(
            f"{snapshot.project} is too large for a code snapshot: it has more than "
            f"{snapshot.exceeded_limit}",
            fix="move the code to its own directory or git repository, or use --no-code-snapshot",
        )
    previous = snapshot_store.load_previous_snapshot() or legacy.load_snapshot(run_directory)
    changes = store.compare_generations(previous, snapshot)
    try:
        snapshot_store.create_directories()
        snapshot = save_snapshot(snapshot, snapshot_store.manifest_path)
    except OSError as error:
        raise LaunchpadError(
            f"cannot store a code snapshot of {snapshot.project}: {error}",
            fix="free space in the run directory (--run-dir), or use --no-code-snapshot",
        ) from None
    event = store.build_event(snapshot, changes)
    messages.append(
        f"took a snapshot of {pluralize(event['file_count'], 'file')} in {event['project']}"
    )
    if event["withheld"]:
        messages.append(store.format_withheld_message(event["withheld"]))
    if changes is not None:
        messages.append(store.format_resume_message(changes))
    return SubmittedCode(event, messages)


def record_bundle(bundle: Bundle, root: Path, run_directory: RunDirectory) -> SubmittedCode:
    """Store the digests of an archive that was sent, to name the changes at the next resume."""
    path = run_directory.path / store.DIRECTORY_NAME / "bundle.json"
    changes = compare_versions(read_json_object(path), bundle.digests) if path.exists() else None
    write_private(path, json.dumps(bundle.digests).encode())
    event = {
        **store.build_git_event(root, (str(root / name) for name in bundle.digests)),
        "file_count": len(bundle.digests),
        "withheld": sorted(bundle.withheld),
        "changes": changes and limit_changes(changes),
    }
    return SubmittedCode(event, [] if changes is None else [store.format_resume_message(changes)])


def has_changed_since_snapshot(spec: JobSpec, run_directory: RunDirectory) -> bool:
    """Return whether a script or module differs from its copy, which the job runs instead."""
    generation = store.read_generation(run_directory).number
    manifest_path = store.SnapshotStore(run_directory, spec, generation).manifest_path
    snapshot = load_snapshot(manifest_path) if spec.code_snapshot else None
    return snapshot is not None and bool(compare_with_working_tree(snapshot).changes)
