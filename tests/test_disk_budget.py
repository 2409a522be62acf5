"""The share of a file system that logs, backups and the event reserve hold together."""

import shutil
from types import SimpleNamespace

import pytest

from launchpad.host.disk_budget import DiskBudget, ReleaseOrder, get_disk_budget


class FixedSizeConsumer:
    def __init__(self, held_bytes):
        self.held_bytes = held_bytes

    def get_held_bytes(self):
        return self.held_bytes

    def release_bytes(self, byte_count):
        self.held_bytes = max(self.held_bytes - byte_count, 0)


def create_budget(directory, monkeypatch, unused_by_job_bytes):
    budget = DiskBudget(directory)
    consumers = [FixedSizeConsumer(size) for size in (200, 500, 100)]
    for order in reversed(ReleaseOrder):
        budget.register(consumers[order], order)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: SimpleNamespace(free=unused_by_job_bytes - budget.get_held_bytes()),
    )
    return budget, consumers


@pytest.mark.parametrize(
    ("pending_bytes", "expected_sizes"),
    [(0, [200, 500, 100]), (3000, [100, 500, 100]), (7000, [0, 200, 100]), (20_000, [0, 0, 0])],
)
def test_pending_write_releases_logs_then_backups_then_reserve(
    tmp_path, monkeypatch, pending_bytes, expected_sizes
):
    budget, consumers = create_budget(tmp_path, monkeypatch, 10_000)
    budget.enforce_limit(pending_bytes)
    assert [consumer.held_bytes for consumer in consumers] == expected_sizes


def test_consumers_share_one_limit(tmp_path, monkeypatch):
    budget, consumers = create_budget(tmp_path, monkeypatch, 10_000)
    assert (budget.can_hold(200), budget.can_hold(201)) == (True, False)
    assert not budget.can_hold(200, pending_bytes=10)
    budget.unregister(consumers[ReleaseOrder.BACKUPS])
    assert budget.can_hold(700)


def test_paths_on_one_file_system_have_one_budget(tmp_path):
    assert get_disk_budget(tmp_path / "missing" / "last.pt") is get_disk_budget(tmp_path)
    assert get_disk_budget("/proc/self") is not get_disk_budget(tmp_path)
