"""Preserves the run's model files before a restart, then commits or rolls back the changes."""

import os

from launchpad.checkpoints.formats.file_validation import (
    CorruptCheckpointError,
    UnknownFormatError,
    check_file,
)
from launchpad.checkpoints.history.save_group import Checkpoint
from launchpad.checkpoints.storage.model_files import find_model_files
from launchpad.checkpoints.storage.preserved_files import PreservedFile, PreservedFiles
from launchpad.checkpoints.storage.recovery import CheckpointRecovery
from launchpad.checkpoints.storage.rollback import quarantine_backup, restore_files
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.probe.checkpointing import names

_WRITER = "the restart"


class RestartTransaction:
    """One transaction spans consecutive restarts until one of them is committed.

    After the commit, only `best` files stay preserved: a script that does not restore its best
    metric overwrites them with a worse model.
    """

    def __init__(self, journal: SaveJournal) -> None:
        self._journal, self._history = journal, journal.history
        self.preserved = PreservedFiles.load(journal.backup_store, "restart")
        self.has_resumed_training = False

    @property
    def is_open(self) -> bool:
        return "first_round" in self.preserved.metadata

    @property
    def first_group_index(self) -> int:
        """The index of the restart's first save group."""
        return int(self.preserved.metadata["first_round"])

    def begin(self, start_time: float) -> None:
        """Call it before any file is moved for the next attempt."""
        if self.is_open:
            self.restore_script_changes()
        else:
            self.finish()
            valid_indexes = [
                save_group.index
                for save_group in self._history.save_groups
                if not save_group.is_dropped
            ]
            first_index = len(self._history.save_groups)
            self.preserved.metadata = {"first_round": first_index, "valid": valid_indexes[-200:]}
        self.preserved.add(find_model_files(self._history, self._journal.spec, start_time))
        self.has_resumed_training = False

    def record_prepared_state(self) -> None:
        """Call it after launchpad has quarantined the files that the attempt must not see."""
        moved_files = [file for file in self.preserved.files.values() if file.is_changed]
        if moved_files:
            self.preserved.discard(file.path for file in moved_files if self._is_corrupt(file))
            self.preserved.metadata["moved"] = [file.path for file in moved_files]
            self.preserved.save_manifest()
        self.preserved.copy_in_background(self._needs_background_copy)

    @staticmethod
    def _is_corrupt(file: PreservedFile) -> bool:
        try:
            check_file(file.find_backup() or file.path)
        except UnknownFormatError:
            return False
        except CorruptCheckpointError:
            return file.symlink_target is None
        return False

    def _needs_background_copy(self, file: PreservedFile) -> bool:
        """Once training has resumed, the run's own files change only through announced writes."""
        return self.is_open and (file.kind != "own" or not self.has_resumed_training)

    def restore_script_changes(self) -> None:
        """Undo an attempt's changes to the preserved files, unless it saved a checkpoint."""
        newest = self._history.get_newest_checkpoint()
        if newest is None or newest.save_group.index < self._history.attempt_start_index:
            moved_paths = set(self.preserved.metadata.get("moved", ()))
            files = [file for path, file in self.preserved.files.items() if path not in moved_paths]
            restore_files(self._journal, self.preserved, files, _WRITER)

    def has_moved(self, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` displaced a file that a rollback will restore."""
        return not checkpoint.files.keys().isdisjoint(self.preserved.metadata.get("moved", ()))

    def commit(self) -> None:
        if self.is_open:
            self.preserved.metadata = {}
            files = self.preserved.files.values()
            self.preserved.discard(file.path for file in files if not _is_best_model(file))
            self.preserved.save_manifest()
            self.quarantine_replaced_best_files()

    def quarantine_replaced_best_files(self) -> None:
        if self.is_open:
            return
        for file in list(self.preserved.files.values()):
            if file.has_other_contents():
                verb = "overwritten" if os.path.exists(file.path) else "removed"
                quarantine_backup(
                    self._journal, self.preserved, file, f"was {verb} after a restart"
                )
                self.preserved.save_manifest()

    def roll_back(self, later_checkpoint: Checkpoint | None) -> bool:
        """Return whether no preserved file had changed. `later_checkpoint` stays in place."""
        files, metadata = list(self.preserved.files.values()), self.preserved.metadata
        if later_checkpoint:
            kept_paths = {*later_checkpoint.files, *metadata.get("moved", ())}
            files = [f for f in files if f.path not in kept_paths and f.symlink_target is None]
        else:
            self._quarantine_new_saves()
        result = restore_files(self._journal, self.preserved, files, _WRITER)
        if not later_checkpoint:
            save_groups = self._history.save_groups
            dropped = (
                save_groups[index] for index in metadata["valid"] if index < len(save_groups)
            )
            revived = [save_group.index for save_group in dropped if save_group.is_dropped]
            self._journal.write("rollback", first_round=self.first_group_index, revived=revived)
        self.preserved.metadata = {}
        self.preserved.discard(self.preserved.files)
        self.preserved.save_manifest()
        return not (result.restored_paths or result.unrestored_paths or later_checkpoint)

    def _quarantine_new_saves(self) -> None:
        """A script that looks for its newest checkpoint would otherwise find one of these."""
        recovery, save_groups = CheckpointRecovery(self._journal), self._history.save_groups
        preserved_paths = self.preserved.files.keys()
        for path in dict.fromkeys(
            write.path for group in save_groups[self.first_group_index :] for write in group.writes
        ):
            is_new = not any(names.is_within(preserved, path) for preserved in preserved_paths)
            if is_new and preserved_paths and os.path.lexists(path):
                recovery.quarantine_path(path, f"was saved during {_WRITER}, which is rolled back")

    def finish(self) -> None:
        """Release the `best` files of a committed transaction."""
        if not self.is_open:
            self.quarantine_replaced_best_files()
            self.preserved.discard(self.preserved.files)
            self.preserved.save_manifest()


def _is_best_model(file: PreservedFile) -> bool:
    return file.kind != "other" and file.symlink_target is None and names.is_best(file.path)
