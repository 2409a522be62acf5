"""Restores the last valid checkpoint on disk, and quarantines newer incomplete or corrupt saves."""

import contextlib
import glob
import itertools
import os
import shutil
from collections.abc import Iterator

from launchpad.checkpoints.formats import directory_scan, layouts
from launchpad.checkpoints.formats.file_validation import (
    CorruptCheckpointError,
    UnknownFormatError,
    check_file,
    find_corruption,
)
from launchpad.checkpoints.history.progress import is_from_training
from launchpad.checkpoints.history.save_group import (
    Checkpoint,
    FileWrite,
    SaveGroup,
    build_checkpoints,
)
from launchpad.checkpoints.storage import latest_pointers
from launchpad.checkpoints.storage.backup_store import Backup, get_fingerprint_size
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names
from launchpad.probe.checkpointing.atomic import is_disk_full_error


class NoSpaceError(LaunchpadError):
    pass


def get_latest_mtime_ns(directory: str) -> int | None:
    mtimes = []
    for file in names.list_files(directory):
        with contextlib.suppress(OSError):
            mtimes.append(os.stat(file).st_mtime_ns)
    return max(mtimes, default=None)


def read_path_state(path: str) -> str | int | None:
    """Return the value for `FileWrite.previous_state`."""
    return get_latest_mtime_ns(path) if os.path.isdir(path) else names.get_fingerprint(path)


def validate_checkpoint(checkpoint: Checkpoint) -> None:
    """Raise CorruptCheckpointError if an essential file of `checkpoint` is invalid."""
    save_group, files = checkpoint.save_group, checkpoint.essential_files
    if save_group.is_discovered or all(
        save_group.verified_fingerprints.get(f, "") == names.get_fingerprint(f) for f in files
    ):
        return
    for write in {write.path: write for write in checkpoint.writes}.values():
        if write.form == "folder":
            # It may be the script's entire output directory, with unrelated files.
            layouts.check_path(write.path, reported_files=set(files))
        elif write.path in files:
            try:
                check_file(write.path)
            except UnknownFormatError:
                if "opaque" not in write.contents:
                    raise
            if os.path.basename(write.path) == "common.pt":  # Megatron writes its shards afterwards
                layouts.check_path(os.path.dirname(write.path))
    save_group.verified_fingerprints |= files


def find_unrecorded_corruption(journal: SaveJournal, backup: Backup) -> str | None:
    """Return why the file that replaced a valid model outside any save group is invalid."""
    history = journal.history
    if (
        not backup.path.endswith(names.TENSOR_SUFFIXES)
        or backup.path in history.last_group_by_path
        or (backup.path, backup.fingerprint) in history.group_by_file_version
    ):
        return None
    reason = find_corruption(backup.path)
    # A shard of a directory checkpoint may have a format that `check_file` never accepts.
    return reason if reason and not find_corruption(backup.backup_path) else None


class CheckpointRecovery:
    def __init__(self, journal: SaveJournal, *, keeps_final_model: bool = False) -> None:
        """`keeps_final_model`: leave complete weights in place, even without optimizer state."""
        self._keeps_final_model = keeps_final_model
        self.kept_model_path: str | None = None
        self._journal = journal
        self._history = journal.history
        self._backup_store = journal.backup_store
        self._quarantined_paths: list[str] = []

    def remove_staging_directories(self) -> None:
        """They contain only partial saves that were never renamed to their final path."""
        for directory in self._journal.staging_directories:
            pattern = f"{glob.escape(directory)}/{names.STAGING_PREFIX}{self._journal.token}-*"
            for staging_path in glob.glob(pattern):
                shutil.rmtree(staging_path, ignore_errors=True)

    def undo_incomplete_saves(self) -> None:
        """Undo the saves that began after the last valid checkpoint."""
        self._restore_unrecorded_models()
        for save_group in reversed(self._history.save_groups):
            if save_group.is_dropped or save_group.is_discovered or self._is_superseded(save_group):
                continue
            candidates = build_checkpoints(save_group, self._history.rank_count)
            valid_writes = {
                write
                for checkpoint in candidates
                if not checkpoint.incomplete_reason
                for write in checkpoint.writes
            }
            reasons = {
                write: checkpoint.incomplete_reason
                for checkpoint in candidates
                if checkpoint.incomplete_reason
                for write in checkpoint.writes
            }
            if reasons and not valid_writes and self._keep_final_model(save_group):
                return
            retained_writes = set(filter(self._keep_new_file, reasons))
            for write in reversed(save_group.writes):
                if write not in valid_writes | retained_writes and (
                    write in reasons or write.files is None
                ):
                    self._undo_write(save_group, write, reasons.get(write) or "was not finished")
            if reasons and not (valid_writes or retained_writes):
                self._journal.write("drop", round=save_group.index, undone=True)
                for directory in {os.path.dirname(write.path) for write in reasons}:
                    if directory_scan.is_numbered(directory):
                        self.quarantine_empty_siblings(directory)
            if valid_writes:
                break
        if self._history.get_newest_checkpoint() is None:
            self._restore_untracked_files()

    def _restore_unrecorded_models(self) -> None:
        """A model that `pickle.dump` wrote is in no save group, but it has a backup."""
        newest_backups = {backup.path: backup for backup in self._backup_store.backups.values()}
        for backup in newest_backups.values():
            if reason := find_unrecorded_corruption(self._journal, backup):
                self._restore_file(backup.path, backup.fingerprint, reason)

    def _is_superseded(self, save_group: SaveGroup) -> bool:
        """A rollback can reinstate an incomplete save of an earlier attempt."""
        is_earlier = save_group.index < self._history.attempt_start_index
        writers = (self._history.last_group_by_path.get(write.path) for write in save_group.writes)
        return is_earlier and any(writer is not save_group for writer in writers)

    def _keep_new_file(self, write: FileWrite) -> bool:
        """A complete file that replaced nothing is quarantined only for a restart."""
        is_complete = write.form != "folder" and bool(write.files)
        is_model = "weights" in write.contents and not names.is_temporary(write.path)
        return self._keeps_final_model and is_complete and is_model and write.previous_state is None

    def _keep_final_model(self, save_group: SaveGroup | None) -> bool:
        """A script's last save may omit the optimizer that its earlier saves had."""
        if (
            not self._keeps_final_model
            or save_group is None
            or save_group.is_dropped
            or save_group.is_startup
        ):
            return False
        weights = [write for write in save_group.writes if "weights" in write.contents]
        if not weights or any(
            p.files is None or names.is_temporary(p.path) for p in save_group.writes
        ):
            return False
        shards = [
            p for p in weights if p.form == "folder" or names.is_named_for_rank(p.path, p.rank)
        ]
        if shards and len({write.rank for write in shards}) < self._history.rank_count:
            return False
        self.kept_model_path = weights[0].path
        return True

    def _undo_write(self, save_group: SaveGroup, write: FileWrite, reason: str) -> None:
        path = write.path
        part_reason = f"is part of a save that {reason}"
        if os.path.isdir(path):
            first_write = next(other for other in save_group.writes if other.path == path)
            if first_write.previous_state is None:
                self.quarantine_path(path, reason)
            for file in names.list_files(path):
                is_new = (
                    isinstance(first_write.previous_state, int)
                    and os.stat(file).st_mtime_ns > first_write.previous_state
                )
                if is_new and file.endswith(names.TENSOR_SUFFIXES):
                    self.quarantine_path(file, part_reason)
        elif names.get_fingerprint(path) not in (None, write.previous_state):
            # A complete file stays in place if no backup can replace it.
            is_replaceable = write.previous_state is None or self._backup_store.has_backup(
                path, str(write.previous_state)
            )
            if is_replaceable or _is_corrupt(path):
                self.quarantine_path(path, reason if write.files is None else part_reason)
        for backup in list(self._backup_store.backups.values()):
            if backup.group_index >= save_group.index and names.is_within(backup.path, path):
                self._restore_file(backup.path, backup.fingerprint, part_reason)

    def _restore_untracked_files(self) -> None:
        """Restore an earlier run's files that this run removed before its first checkpoint."""
        for path, fingerprint in list(self._backup_store.backups):
            if (
                path,
                fingerprint,
            ) not in self._history.group_by_file_version and not os.path.lexists(path):
                self._restore_file(path, fingerprint, "")

    def restore_newest_checkpoint(self, series: str | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is complete or can be restored from backups."""
        corrupt: list[tuple[Checkpoint, str]] = []
        selected = None
        for checkpoint in self._iterate_candidates(series):
            try:
                self._restore_checkpoint(checkpoint)
            except CorruptCheckpointError as error:
                corrupt.append((checkpoint, str(error)))
            else:
                selected = checkpoint
                break
        if selected is None and not self._journal.spec.restart_from_scratch:
            return None  # the run stops, so nothing needs to be quarantined
        for checkpoint, reason in corrupt:
            self._discard_checkpoint(checkpoint, reason)
        for save_group in {other.save_group for other, _ in corrupt} - {
            selected.save_group if selected else None
        }:
            self._journal.write("drop", round=save_group.index)
        if selected:
            self._quarantine_empty_successors(selected)
            self._restore_references(selected)
        return selected

    def _restore_references(self, selected: Checkpoint) -> None:
        """Restore the copies of `selected`, and the pointers to it, that a newer save changed."""
        quarantined_paths, self._quarantined_paths = self._quarantined_paths, []
        for copy in self._history.get_checkpoints(selected.save_group):
            for path, fingerprint in copy.files.items():
                if path in quarantined_paths and not os.path.lexists(path):
                    self._restore_file(path, fingerprint, "")
        for path in quarantined_paths:
            with contextlib.suppress(OSError):
                latest_pointers.retarget_pointers(
                    path, selected.main_write.path, self.quarantine_path
                )
        self._quarantined_paths = []

    def _iterate_candidates(self, series: str | None) -> Iterator[Checkpoint]:
        """Yield checkpoints newest first. Among copies of one save, existing ones come first."""
        checkpoints = _skip_emergency_saves(self._history.iterate_newest_first(series))
        for _, copies in itertools.groupby(checkpoints, lambda c: c.save_group):
            yield from sorted(copies, key=lambda checkpoint: not os.path.exists(checkpoint.path))

    def reject_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Fall back from a complete but unusable checkpoint. Return None if no other exists."""
        save_group = checkpoint.save_group
        candidates = self._history.iterate_newest_first(save_group.series)
        if not any(
            other.save_group is not save_group and self._is_available(other) for other in candidates
        ):
            return None
        self.discard_save_group(checkpoint, "is unusable")
        return self.restore_newest_checkpoint(save_group.series)

    def discard_save_group(self, checkpoint: Checkpoint, reason: str) -> None:
        for copy in self._history.get_checkpoints(checkpoint.save_group):
            self._discard_checkpoint(copy, reason, even_if_shared=True)
        self._journal.write("drop", round=checkpoint.save_group.index)

    def _is_available(self, checkpoint: Checkpoint) -> bool:
        return all(
            self._backup_store.has_backup(path, fingerprint)
            or self._is_file_unchanged(checkpoint, path, fingerprint)
            for path, fingerprint in checkpoint.essential_files.items()
        )

    def _is_file_unchanged(self, checkpoint: Checkpoint, path: str, fingerprint: str) -> bool:
        current_fingerprint = names.get_fingerprint(path)
        if current_fingerprint is None:
            return False
        if current_fingerprint == fingerprint or self._is_from_same_group(checkpoint, path):
            return True
        # `touch` and `cp` change the mtime, which is part of every fingerprint but a zip's.
        is_last_writer = all(
            self._history.last_group_by_path.get(write.path, checkpoint.save_group)
            is checkpoint.save_group
            for write in checkpoint.writes
        )
        are_mtime_based = "-t" in fingerprint and "-t" in current_fingerprint
        return (
            are_mtime_based
            and is_last_writer
            and get_fingerprint_size(current_fingerprint) == get_fingerprint_size(fingerprint)
        )

    def _is_from_same_group(self, checkpoint: Checkpoint, path: str) -> bool:
        """When every rank writes the same file, any rank's version may be the one on disk."""
        fingerprint = names.get_fingerprint(path) or ""
        return self._history.group_by_file_version.get((path, fingerprint)) is checkpoint.save_group

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        for path, fingerprint in checkpoint.essential_files.items():
            if not self._backup_store.has_backup(path, fingerprint) and not self._is_file_unchanged(
                checkpoint, path, fingerprint
            ):
                self._raise_changed_file_error(checkpoint, path, fingerprint)
        restored = [
            self._restore_file(path, fingerprint, "replaced the last valid checkpoint")
            for path, fingerprint in checkpoint.files.items()
            if self._backup_store.has_backup(path, fingerprint)
            and not self._is_from_same_group(checkpoint, path)
        ]
        if any(restored):
            self._journal.log(f"restored {self._journal.format_checkpoint(checkpoint)}")
        validate_checkpoint(checkpoint)

    def _raise_changed_file_error(
        self, checkpoint: Checkpoint, path: str, fingerprint: str
    ) -> None:
        current_fingerprint = names.get_fingerprint(path)
        file_suffix = "" if path == checkpoint.path else f": {os.path.basename(path)}"
        try:
            check_file(path)
        except CorruptCheckpointError as error:
            raise CorruptCheckpointError(
                f"has a file that {error}{file_suffix}" if file_suffix else str(error)
            ) from None
        is_from_run = (path, current_fingerprint) in self._history.group_by_file_version
        was_rewritten = (
            self._history.last_group_by_path.get(path, checkpoint.save_group)
            is not checkpoint.save_group
        )
        if file_suffix or is_from_run or was_rewritten or self._journal.spec.checkpoint_dir:
            raise CorruptCheckpointError(f"was overwritten{file_suffix}")
        raise LaunchpadError(
            f"{self._journal.format_path(path)} is no longer the file that this run saved there",
            fix="to resume from the current file, start a new run with --checkpoint-dir "
            + self._journal.format_path(os.path.dirname(path)),
        )

    def _discard_checkpoint(
        self, checkpoint: Checkpoint, reason: str, *, even_if_shared: bool = False
    ) -> None:
        """Quarantine the remaining files of `checkpoint`, but not the files of other saves."""
        save_group, files = checkpoint.save_group, checkpoint.files
        has_quarantined = False
        for path in dict.fromkeys(write.path for write in checkpoint.writes):
            if (
                self._history.last_group_by_path.get(path, save_group) is not save_group
                and not even_if_shared
            ):
                continue
            first_write = next(write for write in checkpoint.writes if write.path == path)
            owns_directory = directory_scan.is_numbered(path) or (
                first_write.previous_state is None and not save_group.is_discovered
            )
            for target in [path] if owns_directory or path in files else files:
                current_fingerprint = names.get_fingerprint(target)
                is_untracked = (
                    current_fingerprint is not None
                    and current_fingerprint != files.get(target)
                    and not _is_corrupt(target)
                )
                if names.is_within(target, path) and os.path.lexists(target) and not is_untracked:
                    has_quarantined |= self.quarantine_path(target, reason)
        if not has_quarantined and reason != "is missing":
            self._journal.log_once(
                "skipped", f"{self._journal.format_checkpoint(checkpoint)} {reason}"
            )

    def _restore_file(self, path: str, fingerprint: str, reason: str) -> bool:
        if not self._backup_store.has_backup(path, fingerprint):
            return False
        if names.get_fingerprint(path) == fingerprint:
            self._backup_store.remove_backups(
                lambda backup: (backup.path, backup.fingerprint) == (path, fingerprint)
            )
            return False
        if self._keep_final_model(
            self._history.group_by_file_version.get((path, names.get_fingerprint(path) or ""))
        ):
            return False
        if os.path.lexists(path) and not self.quarantine_path(path, reason):
            return False
        try:
            self._backup_store.restore_backup(path, fingerprint)
        except OSError as error:
            message = f"cannot restore {self._journal.format_path(path)}: {error.strerror}"
            if is_disk_full_error(error):  # a fallback would discard a complete checkpoint
                raise NoSpaceError(
                    f"{message}; its backup is "
                    f"{self._backup_store.backups[path, fingerprint].backup_path}",
                    fix="free disk space on that file system, and run `launchpad resume`",
                ) from None
            self._journal.log(message)
            return False
        return True

    def quarantine_path(self, path: str, reason: str) -> bool:
        format_path = self._journal.format_path
        try:
            quarantined_path = self._backup_store.quarantine_path(path)
        except OSError as error:
            self._journal.log(
                f"{format_path(path)} {reason}, and cannot be moved: {error.strerror}"
            )
            return False
        self._quarantined_paths.append(path)
        self._journal.record_event(
            "checkpoint-set-aside", path=path, moved_to=quarantined_path, why=reason
        )
        self._journal.log(
            f"{format_path(path)} {reason}; moved it to {format_path(quarantined_path)}"
        )
        return True

    def _quarantine_empty_successors(self, selected: Checkpoint) -> None:
        """A script that loads the highest-numbered directory would select a new, empty one."""
        for directory in {selected.path, os.path.dirname(selected.path)}:
            if os.path.isdir(directory) and directory_scan.is_numbered(directory):
                self.quarantine_empty_siblings(directory)

    def quarantine_empty_siblings(self, directory: str) -> None:
        parent, name = os.path.split(directory)
        with contextlib.suppress(OSError):
            for entry in os.listdir(parent):
                path = os.path.join(parent, entry)
                is_same_family = names.get_path_pattern(entry) == names.get_path_pattern(name)
                is_later = is_same_family and names.extract_numbers(entry) >= names.extract_numbers(
                    name
                )
                if is_later and os.path.isdir(path) and not names.list_files(path):
                    self.quarantine_path(path, "is empty")


def _skip_emergency_saves(checkpoints: Iterator[Checkpoint]) -> Iterator[Checkpoint]:
    """Prefer a regular save to one that an error handler wrote under another name.

    The handler's weights may be from the middle of the step or epoch that its counter names.
    """
    emergency_saves: list[Checkpoint] = []
    for checkpoint in checkpoints:
        if (
            checkpoint.main_write.is_native
            or checkpoint.save_group.is_discovered
            or is_from_training(checkpoint)
        ):
            family = checkpoint.main_write.family
            yield from (save for save in emergency_saves if save.main_write.family == family)
            yield checkpoint
            yield from checkpoints
            yield from (save for save in emergency_saves if save.main_write.family != family)
            return
        emergency_saves.append(checkpoint)
    yield from emergency_saves


def _is_corrupt(path: str) -> bool:
    try:
        check_file(path)
    except CorruptCheckpointError:
        return True
    return False
