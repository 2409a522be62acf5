"""Reserves disk space, so that a run's events can still be written when the disk is full."""

import os
from contextlib import suppress
from pathlib import Path

from launchpad.host.disk_budget import ReleaseOrder, get_disk_budget

_STEP_BYTES = 256 * 1024
_MAX_BYTES = 8 * 1024 * 1024
_FINAL_EVENTS_BYTES = 64 * 1024
_BLOCK_BYTES = 4096
_BUDGET_SHARE = 0.05


class DiskReservation:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._budget = get_disk_budget(path)
        self._budget.register(self, ReleaseOrder.EVENT_RESERVE)
        self._grow()

    def resize(self) -> None:
        """Grow by one step, or shrink, toward the reserve's share of the disk budget."""
        limit_bytes = min(int(self._budget.get_limit_bytes() * _BUDGET_SHARE), _MAX_BYTES)
        excess_bytes = self.get_held_bytes() - limit_bytes
        if excess_bytes > 0:
            self.release_bytes(excess_bytes)
        elif excess_bytes + _STEP_BYTES <= 0 and self._budget.can_hold(_STEP_BYTES):
            self._grow()

    def get_held_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def release_bytes(self, byte_count: int) -> None:
        """Keep the first increment, or a full disk could not be recorded."""
        if (byte_count := min(byte_count, self.get_held_bytes() - _STEP_BYTES)) > 0:
            self.shrink(byte_count)

    def shrink(self, byte_count: int) -> bool:
        """Return whether any space was freed. Only `remove` frees the last _FINAL_EVENTS_BYTES."""
        with suppress(OSError):
            size = self._path.stat().st_size
            if size > _FINAL_EVENTS_BYTES:
                remaining_bytes = (size - byte_count) // _BLOCK_BYTES * _BLOCK_BYTES
                os.truncate(self._path, max(remaining_bytes, _FINAL_EVENTS_BYTES))
                return True
        return False

    def remove(self) -> None:
        self._budget.unregister(self)
        with suppress(OSError):
            self._path.unlink()

    def _grow(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with suppress(OSError), open(os.open(self._path, flags, 0o600), "wb") as file:
            file.write(os.urandom(_STEP_BYTES))  # zeros use no space on a compressed file system
