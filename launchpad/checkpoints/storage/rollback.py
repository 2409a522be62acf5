"""Restores preserved files to their paths, and quarantines the files that they replace."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from launchpad.checkpoints.storage.preserved_files import PreservedFile, PreservedFiles
from launchpad.checkpoints.storage.recovery import CheckpointRecovery
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.units import pluralize

_MAX_LISTED_PATHS = 4


@dataclass
class RollbackResult:
    restored_paths: list[str] = field(default_factory=list)
    unrestored_paths: list[str] = field(default_factory=list)


def restore_files(
    journal: SaveJournal, preserved: PreservedFiles, files: Iterable[PreservedFile], writer: str
) -> RollbackResult:
    """Restore the `files` that changed. `writer` names the cause of the change in messages."""
    result, recovery = RollbackResult(), CheckpointRecovery(journal)
    changed_files = [file for file in files if file.has_other_contents()]
    # Files of unknown origin are restored only after a bulk deletion, because their owner may have
    # deleted them deliberately.
    was_wiped = any(
        not os.path.lexists(file.path if file.kind == "own" else os.path.dirname(file.path))
        for file in changed_files
    )
    for file in changed_files:
        exists = os.path.lexists(file.path)
        if file.kind != "own" and not (was_wiped and (file.kind == "model" or not exists)):
            if file.kind == "model" and file.symlink_target is None:
                quarantine_backup(journal, preserved, file, f"changed during {writer}")
                result.unrestored_paths.append(file.path)
            continue
        try:
            if file.symlink_target is None and file.find_backup() is None:
                raise FileNotFoundError("it was overwritten before a copy was complete")
            if exists and not recovery.quarantine_path(file.path, f"was replaced during {writer}"):
                raise FileExistsError("its path is occupied")
            preserved.restore(file, file.path)
        except OSError as error:
            result.unrestored_paths.append(file.path)
            backup_path = file.find_backup()
            location = f"; its backup is {backup_path}" if backup_path else ""
            reason = error.strerror or error
            journal.log(f"cannot restore {journal.format_path(file.path)}: {reason}{location}")
            preserved.files.pop(file.path)  # so that the backup is not deleted
        else:
            result.restored_paths.append(file.path)
    if paths := result.restored_paths:
        journal.record_event("files-restored", paths=paths[:100], count=len(paths))
        listed = ", ".join(map(journal.format_path, paths[:_MAX_LISTED_PATHS]))
        more = " and others" if len(paths) > _MAX_LISTED_PATHS else ""
        journal.log(
            f"restored {pluralize(len(paths), 'file')} from before {writer}: {listed}{more}"
        )
    return result


def quarantine_backup(
    journal: SaveJournal, preserved: PreservedFiles, file: PreservedFile, event: str
) -> None:
    """Keep the preserved version of a changed file permanently, and print its path."""

    def move_backup(directory: Path) -> str:
        name = os.path.basename(file.path)
        candidates = (directory / f"{name}.{index}.aside" for index in itertools.count(1))
        target_path = str(next(path for path in candidates if not os.path.lexists(path)))
        preserved.restore(file, target_path)
        return target_path

    shown_path = journal.format_path(file.path)
    try:
        backup_path = file.find_backup() or file.path
        target_path = journal.backup_store.run_in_private_directory(
            backup_path, "aside", move_backup
        )
    except OSError as error:
        journal.log(
            f"{shown_path} {event}; cannot keep the earlier file: {error.strerror or error}"
        )
        preserved.discard([file.path])
        return
    journal.record_event("checkpoint-set-aside", path=file.path, moved_to=target_path, why=event)
    journal.log(f"{shown_path} {event}; the earlier file is {journal.format_path(target_path)}")
