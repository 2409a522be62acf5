"""Selects the checkpoint for the next attempt, and builds that attempt's probe settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from launchpad.checkpoints.formats import directory_scan
from launchpad.checkpoints.formats.file_validation import CorruptCheckpointError, check_file
from launchpad.checkpoints.history.save_group import Checkpoint
from launchpad.checkpoints.resume import argument_edit
from launchpad.checkpoints.resume.resume_verifier import RESTART_FROM_SCRATCH_HINT
from launchpad.checkpoints.storage import discovery
from launchpad.checkpoints.storage.recovery import CheckpointRecovery
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names

CHECKPOINT_VARIABLE = "LAUNCHPAD_CHECKPOINT"
_MAX_GUARDED_GROUPS = 200
_MAX_GUARDED_PRESERVED_FILES = 2_000


@dataclass(frozen=True)
class CheckpointResume:
    """An attempt's checkpoint, with the arguments and environment that pass it to the script."""

    path: str | None
    step: int | None
    args: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    edit: argument_edit.ArgumentEdit | None = None  # for the scripts inside a wrapped command


def resolve_checkpoint_dir(journal: SaveJournal) -> str | None:
    spec = journal.spec
    return os.path.realpath(spec.cwd / spec.checkpoint_dir) if spec.checkpoint_dir else None


def select_checkpoint(
    journal: SaveJournal,
    recovery: CheckpointRecovery,
    *,
    use_older_checkpoint: bool,
    untracked_reads: list[str],
) -> Checkpoint | None:
    """Restore and return the checkpoint to resume from, or None to start from the beginning.

    `untracked_reads` are the files that the last attempt tried to load and this run did not save.
    """
    spec, history = journal.spec, journal.history
    recovery.undo_incomplete_saves()
    newest = history.get_newest_checkpoint()
    selected = recovery.restore_newest_checkpoint()
    directory = resolve_checkpoint_dir(journal)
    is_set_by_user = newest is None and argument_edit.has_resume_argument(
        spec.args, spec.resume_with
    )
    if directory and os.path.exists(directory) and not os.path.isdir(directory):
        raise LaunchpadError(
            f"--checkpoint-dir {spec.checkpoint_dir} is a file",
            fix="pass the directory that contains it",
        )
    if directory and not is_set_by_user and (selected is None or selected.save_group.is_discovered):
        discovery.discover_checkpoints(journal, directory, recovery=recovery)
        selected = recovery.restore_newest_checkpoint()
    if use_older_checkpoint and not _handle_corrupt_read(recovery, untracked_reads) and selected:
        rejected, selected = selected, recovery.reject_checkpoint(selected)
        if selected is None:
            if not spec.restart_from_scratch:
                raise LaunchpadError(
                    f"{journal.format_checkpoint(rejected)} is unusable, "
                    "and there is no older checkpoint",
                    fix=f"fix the cause and run `launchpad resume`, {RESTART_FROM_SCRATCH_HINT}",
                )
            recovery.discard_save_group(rejected, "is unusable")
    if newest and selected is None and not spec.restart_from_scratch:
        raise LaunchpadError(
            f"cannot resume: checkpoint {journal.format_checkpoint(newest)} "
            "and all older checkpoints are missing or corrupt",
            fix="pass --restart-from-scratch to restart the script from the beginning",
        )
    if newest and selected and selected.save_group.index < newest.save_group.index:
        journal.log(f"falling back to {journal.format_checkpoint(selected)}")
    return selected


def _handle_corrupt_read(recovery: CheckpointRecovery, untracked_reads: list[str]) -> bool:
    """Return whether the load failed on an untracked file, such as an earlier run's save.

    The file is quarantined only if the script can load an older one of the same family instead.
    """
    if not untracked_reads:
        return False
    path = untracked_reads[-1]
    try:
        check_file(path)
    except CorruptCheckpointError as error:
        directory = os.path.dirname(path)
        checkpoint_path, reason = (
            (directory, "is corrupt")
            if directory_scan.is_numbered(directory)
            else (path, str(error))
        )
        parent, name = os.path.split(checkpoint_path)
        entries = os.listdir(parent) if os.path.exists(checkpoint_path) else []
        similar_names = [
            entry
            for entry in entries
            if names.get_path_pattern(entry) == names.get_path_pattern(name)
        ]
        is_checkpoint = (
            checkpoint_path == directory
            or names.has_checkpoint_name(path)
            or directory_scan.is_numbered(os.path.splitext(path)[0])
        )
        if (
            is_checkpoint
            and len(similar_names) > 1
            and name == max(similar_names, key=names.extract_numbers)
        ):
            recovery.quarantine_path(checkpoint_path, reason)
        return True
    return False


def build_probe_settings(
    journal: SaveJournal, selected: Checkpoint | None, preserved_paths: Iterable[str]
) -> dict[str, Any]:
    save_groups = journal.history.save_groups
    # The last save group of each series, regardless of age, and the newest groups.
    protected_groups = [
        *{save_group.series: save_group for save_group in save_groups}.values(),
        *save_groups[-_MAX_GUARDED_GROUPS:],
    ]
    protected_paths = [
        file
        for save_group in protected_groups
        for write in save_group.writes
        for file in write.files or ()
    ]
    protected_paths = [
        *reversed(list(preserved_paths)[:_MAX_GUARDED_PRESERVED_FILES]),
        *protected_paths,
    ]
    return {
        "token": journal.token,
        "store": str(journal.backup_store.state_directory),
        "atomic": journal.spec.atomic_saves and not journal.spec.observe_only,
        "checkpoint_dir": resolve_checkpoint_dir(journal),
        "guarded": list(
            dict.fromkeys(reversed([*protected_paths, *(selected.files if selected else ())]))
        )[::-1],
    }
