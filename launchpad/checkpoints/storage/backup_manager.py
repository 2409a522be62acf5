"""Keeps a backup of the last valid checkpoint while a script replaces or removes it."""

import functools
import itertools
import math
import os
import time

from launchpad.checkpoints.history.save_group import MAX_GROUPS_IN_FLIGHT, Checkpoint
from launchpad.checkpoints.storage.backup_consumer import BackupConsumer
from launchpad.checkpoints.storage.backup_store import Backup, get_fingerprint_size, get_free_bytes
from launchpad.checkpoints.storage.flusher import Flusher
from launchpad.checkpoints.storage.recovery import find_unrecorded_corruption
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.host.disk_budget import DiskBudget, ReleaseOrder, get_disk_budget
from launchpad.probe.checkpointing import names
from launchpad.serialization import encode_record
from launchpad.units import format_size

# Bounds the work when a script removes a large data directory.
_MAX_FILES_PER_PATH = 10_000
# Per save group. During a copy the leader handles no messages and the job waits.
_MAX_COPY_TIME_S = 2.0
# How long a removed checkpoint may exceed the disk budget while no new save has begun.
_MAX_WAIT_FOR_SAVE_S = 5.0


class BackupManager:
    def __init__(self, journal: SaveJournal) -> None:
        self._journal = journal
        self._history = journal.history
        self._backup_store = journal.backup_store
        # One checkpoint from each of the newest two save groups that have one.
        self._valid_checkpoints: list[Checkpoint] = []
        self._copy_time_s = 0.0  # in the current save group
        self._is_copying_too_slow = False
        self._pinned_until = 0.0  # until then, the last valid checkpoint's backups are not released
        self._has_fault = False
        self._consumers: dict[DiskBudget, BackupConsumer] = {}
        self._get_directory_budget = functools.lru_cache(maxsize=16)(get_disk_budget)
        self._flusher = Flusher()

    def record_valid_checkpoint(self, checkpoint: Checkpoint) -> None:
        """The previous checkpoint remains a fallback until the next save, if space allows."""
        others = [
            other
            for other in self._valid_checkpoints
            if other.save_group is not checkpoint.save_group
        ]
        size_bytes = sum(map(get_fingerprint_size, checkpoint.files.values()))
        has_space = not self._backup_store.backups or self._get_budget(
            checkpoint.main_write.path
        ).can_hold(0, size_bytes)
        self._valid_checkpoints = [*(others[-1:] if has_space else ()), checkpoint]
        self._prune_backups(before_index=checkpoint.save_group.index + (not has_space))
        self._flusher.schedule_flush(list(checkpoint.files))

    def begin_attempt(self, checkpoint: Checkpoint | None) -> None:
        self._pinned_until, self._has_fault = 0, False
        checkpoints = (
            self._history.iterate_newest_first(checkpoint.save_group.series)
            if checkpoint
            else iter(())
        )
        older = (
            other
            for other in checkpoints
            if checkpoint and other.save_group is not checkpoint.save_group
        )
        self._valid_checkpoints = [*itertools.islice(older, 1), *filter(None, [checkpoint])]

    def pin_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Back it up now: no probe reports what a shell script removes before ranks start."""
        for path in checkpoint.files:
            self.back_up_path(path, frees_space=False, includes_untracked=True)
        self._pinned_until = math.inf

    def begin_save_group(self, path: str) -> None:
        """Release obsolete backups when a new save group begins with a write to `path`."""
        self._copy_time_s = 0.0
        if self._valid_checkpoints and names.get_path_pattern(path) in {
            write.family for write in self._valid_checkpoints[-1].writes
        }:
            self._valid_checkpoints = self._valid_checkpoints[-1:]
        incomplete_indexes = (
            save_group.index
            for save_group in self._history.list_recent_groups(MAX_GROUPS_IN_FLIGHT)
            if self._history.is_incomplete(save_group)
        )
        self._prune_backups(
            before_index=next(incomplete_indexes, len(self._history.save_groups) - 1)
        )
        expected_bytes = (
            sum(map(get_fingerprint_size, self._valid_checkpoints[-1].files.values()))
            if self._valid_checkpoints
            else 0
        )
        self._get_budget(path).enforce_limit(expected_bytes)

    def _prune_backups(self, before_index: int) -> None:
        if not self._backup_store.backups:
            return
        copies = [
            copy
            for checkpoint in self._valid_checkpoints
            for copy in self._history.get_checkpoints(checkpoint.save_group)
        ]
        needed_versions = {version for copy in copies for version in copy.files.items()}

        def is_obsolete(backup: Backup) -> bool:
            version = (backup.path, backup.fingerprint)
            is_only_copy = (
                not self._valid_checkpoints and version not in self._history.group_by_file_version
            )
            return (
                backup.group_index < before_index
                and version not in needed_versions
                and not is_only_copy
                and not find_unrecorded_corruption(self._journal, backup)
            )

        self._backup_store.remove_backups(is_obsolete, is_urgent=False)

    def back_up_path(self, path: str, *, frees_space: bool, includes_untracked: bool) -> bool:
        """Back up the checkpoint files at or below `path`. Return whether all are backed up.

        `frees_space`: the script may depend on the disk space that destroying `path` frees.
        `includes_untracked`: also back up the files that an earlier run left there.
        """
        files = names.list_files(path)[:_MAX_FILES_PER_PATH]
        fingerprints = names.get_fingerprints(files)
        to_back_up = {
            f: fingerprint
            for f, fingerprint in fingerprints.items()
            if self._needs_backup(f, fingerprint, includes_untracked)
        }
        size_bytes = sum(map(get_fingerprint_size, to_back_up.values()))
        if not to_back_up:
            return False
        shown_path = self._journal.format_path(path)
        self._pinned_until = time.monotonic() + _MAX_WAIT_FOR_SAVE_S
        is_over_budget = frees_space and not self._get_budget(path).can_hold(size_bytes, size_bytes)
        if is_over_budget or self._backup_store.prefers_copy(path, size_bytes):
            to_back_up = {
                f: fingerprint
                for f, fingerprint in to_back_up.items()
                if not self._back_up_by_copy(f, fingerprint)
            }
        if to_back_up and frees_space and get_free_bytes(path) < size_bytes * 1.05:
            if not self.release_space(path, backups_under=path):
                self._report_no_space(path, size_bytes)
            return False
        for file, fingerprint in to_back_up.items():
            try:
                backup = self._backup_store.link_backup(
                    file, fingerprint, len(self._history.save_groups) - 1
                )
            except OSError as error:
                if self._back_up_by_copy(file, fingerprint, is_durable=False):
                    continue
                if frees_space:
                    self._journal.log_once(
                        "no links",
                        f"cannot back up {shown_path} during the next save: {error.strerror}",
                    )
                return False
            self._record_backup(backup)
        return True

    def _back_up_by_copy(self, path: str, fingerprint: str, *, is_durable: bool = True) -> bool:
        group_index = len(self._history.save_groups) - 1
        if self._backup_store.has_backup(path, fingerprint):
            return False  # `BackupStore.link_backup` renews the existing backup
        file = Backup(path, fingerprint, path, group_index, os.stat(path).st_ino)
        if copy := self._copy_to_other_file_system(file, is_durable=is_durable):
            self._record_backup(copy)
        return copy is not None

    def _record_backup(self, backup: Backup) -> None:
        self._get_budget(backup.backup_path)
        self._journal.write("kept", **encode_record(backup))

    def _report_no_space(self, path: str, size_bytes: int) -> None:
        self._journal.log_once(
            "no space",
            f"not enough disk space to back up {self._journal.format_path(path)} "
            f"({format_size(size_bytes)}) during the next save",
        )

    def _get_budget(self, path: str) -> DiskBudget:
        """Return the budget of the file system of `path`, in which the backups are registered."""
        budget = self._get_directory_budget(os.path.dirname(path))
        if budget not in self._consumers:
            device = budget.directory.stat().st_dev
            self._consumers[budget] = BackupConsumer(
                self._backup_store, device, self._release_backups
            )
            budget.register(self._consumers[budget], ReleaseOrder.BACKUPS)
        return budget

    def is_over_budget(self, path: str) -> bool:
        """Return whether the backups exceed the budget, or will once `path` is removed."""
        size_bytes = sum(
            get_fingerprint_size(backup.fingerprint)
            for backup in self._backup_store.backups.values()
            if not backup.is_copy
        )
        return size_bytes > 0 and size_bytes > self._get_budget(path).get_limit_bytes(size_bytes)

    def reserve_space(self) -> bool:
        """Enforce the budgets before an unrelated write. Return whether a save holds backups."""
        self._pinned_until = 0
        for budget in list(self._consumers):
            budget.enforce_limit()
        return self._is_saving() and bool(self._backup_store.backups)

    def pin_backups(self) -> None:
        """After a fault, a backup may be the only valid checkpoint until the next attempt."""
        self._has_fault = True

    def _is_saving(self) -> bool:
        save_groups = self._history.list_recent_groups(1)
        if any(save_group in save_groups for save_group, _ in self._history.open_writes.values()):
            return True
        return any(map(self._history.is_incomplete, save_groups))

    def _release_backups(self, backups: list[Backup], byte_count: int) -> None:
        """Remove fallbacks first. Keep the last valid checkpoint while a save replaces it."""
        needed = (
            self._valid_checkpoints[-1].files.items()
            if self._valid_checkpoints
            else self._backup_store.backups.keys()
        )
        open_paths = {write.path for _, write in self._history.open_writes.values()}
        last_copies = [
            k for k in backups if (k.path, k.fingerprint) in needed or k.path in open_paths
        ]
        fallbacks = set(backups) - set(last_copies)
        self._backup_store.remove_backups(fallbacks.__contains__)
        is_pinned = self._has_fault or time.monotonic() < self._pinned_until or self._is_saving()
        if (
            is_pinned
            or sum(get_fingerprint_size(backup.fingerprint) for backup in fallbacks) >= byte_count
        ):
            return
        for backup in last_copies:
            copy = (
                None
                if backup.is_copy
                else self._copy_to_other_file_system(backup, is_durable=False)
            )
            self._backup_store.remove_backups(backup.__eq__)
            if copy:
                self._record_backup(copy)
            elif not os.path.exists(backup.path):
                self._report_no_space(backup.path, get_fingerprint_size(backup.fingerprint))

    def _needs_backup(self, path: str, fingerprint: str, includes_untracked: bool) -> bool:
        save_group = self._history.group_by_file_version.get((path, fingerprint))
        if save_group is None:
            is_state = path.endswith((*names.TENSOR_SUFFIXES, ".json")) or names.is_metadata_file(
                path
            )
            return includes_untracked and (is_state or path in self._history.last_group_by_path)
        is_last_written = includes_untracked and path in self._history.last_group_by_path
        return (
            is_last_written
            or not self._valid_checkpoints
            or save_group.index >= self._valid_checkpoints[0].save_group.index
        )

    def release_space(self, path: str, *, backups_under: str = os.sep) -> bool:
        """Free the space held by `path` and by the backups of files below `backups_under`.

        Return whether the last valid checkpoint's files there were copied to another file system.
        """
        group_index = len(self._history.save_groups) - 1
        at_risk = {
            (file, fingerprint): Backup(file, fingerprint, file, group_index, os.stat(file).st_ino)
            for file in names.list_files(path)[:_MAX_FILES_PER_PATH]
            if (fingerprint := names.get_fingerprint(file))
        }
        at_risk = {key: file for key, file in at_risk.items() if self._needs_backup(*key, True)}
        at_risk |= {
            key: k
            for key, k in self._backup_store.backups.items()
            if names.is_within(k.path, backups_under)
        }
        needed = (
            self._valid_checkpoints[-1].files.items() if self._valid_checkpoints else at_risk.keys()
        )
        copies = [
            self._copy_to_other_file_system(at_risk[key], is_durable=False)
            for key in at_risk.keys() & needed
        ]
        self._backup_store.remove_backups(
            lambda backup: names.is_within(backup.path, backups_under) and backup not in copies
        )
        for copy in filter(None, copies):
            if self._backup_store.backups.get((copy.path, copy.fingerprint)) != copy:
                self._record_backup(copy)
        return bool(copies) and all(copies)

    def _copy_to_other_file_system(self, file: Backup, *, is_durable: bool) -> Backup | None:
        if file.is_copy:
            return file
        if self._is_copying_too_slow:
            return None
        start_time = time.monotonic()
        deadline = start_time + _MAX_COPY_TIME_S - self._copy_time_s
        copy = self._backup_store.copy_to_other_file_system(file, deadline, is_durable=is_durable)
        self._copy_time_s += time.monotonic() - start_time
        self._is_copying_too_slow = self._copy_time_s > _MAX_COPY_TIME_S
        return copy

    def release_all(self) -> None:
        self._backup_store.clear()
        self._flusher.cancel()
        while self._consumers:
            budget, consumer = self._consumers.popitem()
            budget.unregister(consumer)
