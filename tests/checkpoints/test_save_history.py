"""A long run's save history stays bounded, and retains the checkpoints that a restart needs."""

from launchpad.checkpoints.history import save_history
from launchpad.checkpoints.history.save_history import SaveHistory

RANK_COUNT = 4


def record_save(history, step, name, holds):
    for rank in range(RANK_COUNT):
        path = f"/out/{name}/rank{rank}.pt"
        common = {"rank": rank, "save": step, "at": step, "trained": step}
        file_fields = {"path": path, "form": "file", "holds": holds, "position": [None, None, step]}
        defaults = {"shape": 0, "call": None, "in_call": False, "before": None, "optimizers": 1}
        history.apply_entry({"what": "begin", "counts": True, **common, **file_fields, **defaults})
        files = {path: f"9-z{step}-{rank}"}
        history.apply_entry({"what": "end", "succeeded": True, "files": files, **common})


def test_old_saves_are_evicted_except_the_last_full_checkpoints(monkeypatch):
    monkeypatch.setattr(save_history, "_RETAINED_WRITE_COUNT", 100)
    history = SaveHistory()
    history.apply_entry({"what": "attempt", "number": 0, "ranks": RANK_COUNT})
    for step in range(1, 21):
        record_save(history, step, f"state_{step}", ["weights", "optimizer"])
    for step in range(21, 900):
        record_save(history, step, f"export_{step}", ["weights"])
        write_count = sum(len(group.writes) for group in history.save_groups)
        tables = (
            history.group_by_file_version,
            history.groups_by_fingerprint,
            history.last_group_by_path,
        )
        assert max(write_count, *map(len, tables)) <= 2 * (100 + 9 * RANK_COUNT)
    assert [checkpoint.save_group.step for checkpoint in history.iterate_newest_first()] == [
        *range(20, 12, -1)
    ]
