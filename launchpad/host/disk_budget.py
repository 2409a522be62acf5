"""Limits what launchpad stores on a file system, so that the job never runs out of space for it.

One write of the job can fill a disk between two polls. So launchpad holds only a small share of
the space that would be free without it, and that limit shrinks as the job's files grow.
"""

import enum
import os
import shutil
from pathlib import Path
from typing import Protocol

MAX_SHARE = 0.1


class ReleaseOrder(enum.IntEnum):
    """Consumers with a lower value release their space first."""

    LOGS = 0
    BACKUPS = 1
    EVENT_RESERVE = 2


class DiskConsumer(Protocol):
    def get_held_bytes(self) -> int:
        """Return the bytes that deleting this consumer's files would free. Must be cheap."""

    def release_bytes(self, byte_count: int) -> None:
        """Free at least `byte_count` bytes before returning, or as many as possible."""


class DiskBudget:
    """The consumers of one file system in this process."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._consumers: dict[DiskConsumer, ReleaseOrder] = {}

    def register(self, consumer: DiskConsumer, order: ReleaseOrder) -> None:
        self._consumers[consumer] = order

    def unregister(self, consumer: DiskConsumer) -> None:
        self._consumers.pop(consumer, None)

    def get_held_bytes(self) -> int:
        return sum(consumer.get_held_bytes() for consumer in list(self._consumers))

    def get_limit_bytes(self, pending_bytes: int = 0) -> int:
        """Return what all consumers may hold once the job has written `pending_bytes` more."""
        try:
            free_bytes = shutil.disk_usage(_find_existing_directory(self.directory)).free
        except OSError:  # a failed query is no evidence of a full disk, nor of free space
            return self.get_held_bytes()
        return int(max(free_bytes + self.get_held_bytes() - pending_bytes, 0) * MAX_SHARE)

    def can_hold(self, byte_count: int, pending_bytes: int = 0) -> bool:
        """Return whether `byte_count` more bytes stay within the limit."""
        return self.get_held_bytes() + byte_count <= self.get_limit_bytes(pending_bytes)

    def enforce_limit(self, pending_bytes: int = 0) -> None:
        """Release what exceeds the limit. A save that begins passes its expected size."""
        if not self.get_held_bytes():
            return
        limit_bytes = self.get_limit_bytes(pending_bytes)
        for consumer, _ in sorted(self._consumers.items(), key=lambda item: item[1]):
            if (excess_bytes := self.get_held_bytes() - limit_bytes) > 0:
                consumer.release_bytes(excess_bytes)


_budgets_by_device: dict[int, DiskBudget] = {}


def get_disk_budget(path: str | Path) -> DiskBudget:
    """Return the budget of the file system that holds `path`, which need not exist."""
    directory = _find_existing_directory(Path(path).absolute())
    budget = _budgets_by_device.setdefault(directory.stat().st_dev, DiskBudget(directory))
    budget.directory = directory  # an earlier one may be deleted, and its parent on another device
    return budget


def enforce_disk_budgets() -> None:
    for budget in list(_budgets_by_device.values()):
        budget.enforce_limit()


def _find_existing_directory(path: Path) -> Path:
    while not os.path.isdir(path) and path != path.parent:
        path = path.parent
    return path
