"""Adapts the backups on one file system to the consumer interface of its disk budget."""

from collections.abc import Callable

from launchpad.checkpoints.storage.backup_store import Backup, BackupStore, get_fingerprint_size


class BackupConsumer:
    def __init__(
        self,
        backup_store: BackupStore,
        device: int,
        release_backups: Callable[[list[Backup], int], None],
    ) -> None:
        self._backup_store = backup_store
        self._device = device
        self._release_backups = release_backups

    def get_held_bytes(self) -> int:
        return sum(
            get_fingerprint_size(backup.fingerprint)
            for backup in self._backup_store.list_space_holders(self._device)
        )

    def release_bytes(self, byte_count: int) -> None:
        if backups := self._backup_store.list_space_holders(self._device):
            self._release_backups(backups, byte_count)
