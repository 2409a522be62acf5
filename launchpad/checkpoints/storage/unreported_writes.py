"""Completes the writes whose end no probe reports: streams, and a killed rank's last write."""

import contextlib
import os
import shutil

from launchpad.checkpoints.formats import layouts
from launchpad.checkpoints.formats.file_validation import (
    CorruptCheckpointError,
    UnknownFormatError,
    check_file,
)
from launchpad.checkpoints.history.save_group import FileWrite, SaveGroup
from launchpad.checkpoints.history.save_history import SaveHistory
from launchpad.checkpoints.storage import reconciliation
from launchpad.checkpoints.storage.recovery import CheckpointRecovery
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.probe.checkpointing import names, undo_log

_MAX_OPEN_WRITE_AGE_GROUPS = 64


def adopt_finished_writes(journal: SaveJournal, *, have_ranks_exited: bool) -> None:
    history = journal.history
    for (rank, save_id), (save_group, write) in list(history.open_writes.items()):
        if write.form != "stream" and not have_ranks_exited:
            continue
        files = None
        is_superseded = history.last_group_by_path.get(write.path) is not save_group
        with contextlib.suppress(CorruptCheckpointError, OSError):
            if not is_superseded:
                is_directory = write.form == "folder"
                files = (
                    _inspect_directory_write(history, save_group, write)
                    if is_directory
                    else _inspect_file_write(save_group, write)
                )
        is_stale = len(history.save_groups) - save_group.index > _MAX_OPEN_WRITE_AGE_GROUPS
        if files is not None or is_superseded or is_stale:
            journal.write("end", rank=rank, save=save_id, files=files, succeeded=files is not None)
    if have_ranks_exited and not journal.spec.observe_only:
        _undo_data_writes(journal)
        if journal.needs_reconciliation:
            journal.needs_reconciliation = False
            reconciliation.adopt_unrecorded_checkpoints(journal)


def _inspect_file_write(save_group: SaveGroup, write: FileWrite) -> dict[str, str] | None:
    """Return the written file's fingerprint by path, or None if the write is unfinished.

    The result is empty if the script has removed the file. Raises CorruptCheckpointError.
    """
    has_advanced = write.form == "stream" and write.rank in save_group.advanced_ranks
    fingerprint = names.get_fingerprint(write.path)
    if fingerprint is None:
        return {} if has_advanced else None
    if fingerprint == write.previous_state and not has_advanced:
        return None
    # A metadata file may be empty or have any format.
    if "note" not in write.contents or not has_advanced:
        try:
            check_file(write.path)
        except UnknownFormatError:
            if not (has_advanced and "opaque" in write.contents):
                raise
    return {write.path: fingerprint}


def _inspect_directory_write(
    history: SaveHistory, save_group: SaveGroup, write: FileWrite
) -> dict[str, str] | None:
    """Return the unreported files in a directory that rank 0 finished, if all are new."""
    peers = [other for other in save_group.writes if other.path == write.path]
    if not any(peer.rank == 0 and peer.files is not None for peer in peers):
        return None
    layouts.check_path(write.path, history.rank_count)
    reported_files = {file for peer in peers for file in peer.files or ()}
    previous_mtime_ns = peers[0].previous_state if isinstance(peers[0].previous_state, int) else 0
    files = {}
    for file in names.list_files(write.path):
        if file not in reported_files and file.endswith(names.TENSOR_SUFFIXES):
            if os.stat(file).st_mtime_ns <= previous_mtime_ns:
                return None
            files[file] = names.get_fingerprint(file) or ""
    return files


def _undo_data_writes(journal: SaveJournal) -> None:
    """Restore or quarantine each data file that a kill left corrupt during a write in place."""
    directory = journal.backup_store.state_directory / undo_log.DIRECTORY_NAME
    for record in directory.glob(f"*{undo_log.RECORD_SUFFIX}"):
        path, backup = os.readlink(record), record.with_suffix(undo_log.BACKUP_SUFFIX)
        try:
            check_file(path)
        except CorruptCheckpointError as error:
            if backup.exists():
                with contextlib.suppress(OSError):
                    shutil.copy2(backup, path)  # keeps the inode, and so the user's hard links
                    journal.log(
                        f"{journal.format_path(path)} {error}; restored its previous contents"
                    )
            elif os.path.exists(path):
                CheckpointRecovery(journal).quarantine_path(path, str(error))
    shutil.rmtree(directory, ignore_errors=True)
