"""The save journal stays bounded, survives compaction, and is checked against the disk."""

import json
import os
import random

import pytest

from launchpad.checkpoints.history import checkpoint_index
from launchpad.checkpoints.history import save_history as history_module
from launchpad.checkpoints.storage import save_journal as journal_module
from launchpad.checkpoints.storage.save_journal import JOURNAL_EVENT, SaveJournal
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.spec.job import JobSpec

FULL, WEIGHTS = ["optimizer", "progress", "weights"], ["weights"]


def open_journal(directory, events=(), record=lambda *_, **__: None):
    return SaveJournal(JobSpec(script="train.py", cwd=directory), list(events), record, print)


def record_save(journal, step, name, holds, rank=0, is_finished=True):
    path, common = f"/out/{name}", {"rank": rank, "save": f"{step}-{name}", "trained": step}
    contents = {"holds": holds, "position": [None, None, step], "shape": 0, "optimizers": 1}
    context = {"call": None, "in_call": False, "before": None, "counts": True, "form": "file"}
    journal.write("begin", path=path, **common, **contents, **context)
    if is_finished:
        journal.write("end", files={path: f"9-z{step}-{rank}"}, succeeded=True, **common)


def describe_history(history):
    checkpoints = [
        (checkpoint.save_group.index, checkpoint.path, checkpoint.files)
        for checkpoint in history.iterate_newest_first()
    ]
    last_groups = {path: group.index for path, group in history.last_group_by_path.items()}
    return checkpoints, last_groups, set(history.open_writes), len(history.save_groups)


@pytest.mark.parametrize("seed", range(10))
def test_reloading_a_compacted_journal_gives_the_live_state(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(journal_module, "MIN_ENTRIES_BETWEEN_COMPACTIONS", 17)
    monkeypatch.setattr(history_module, "_RETAINED_WRITE_COUNT", 20)
    generator, events = random.Random(seed), []

    def record(type, **fields):
        events.append(json.loads(json.dumps({"type": type, **fields})))

    live = open_journal(tmp_path, record=record)
    live.write("attempt", number=0, ranks=2, token=live.token)
    live.write("restart_state", state={"seed": seed})
    for step in range(1, 100):
        name, holds = generator.choice([(f"{step}/", FULL), ("last_", FULL), ("ema_", WEIGHTS)])
        for rank in range(2):
            record_save(live, step, f"{name}rank{rank}.pt", holds, rank, generator.random() < 0.95)
        if generator.random() < 0.05:
            live.write("drop", round=len(live.history.save_groups) - 1, undone=True)
            live.write("attempt", number=step, ranks=2, token=live.token)
        reloaded = open_journal(tmp_path, events)
        assert describe_history(reloaded.history) == describe_history(live.history)
    assert any("snapshot" in event for event in events)
    assert (reloaded.token, reloaded.restart_state) == (live.token, {"seed": seed})


def test_journal_file_is_bounded_and_keeps_other_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "MIN_ENTRIES_BETWEEN_COMPACTIONS", 100)
    monkeypatch.setattr(history_module, "_RETAINED_WRITE_COUNT", 50)
    run_directory = RunDirectory(tmp_path / "run")
    writer = RunWriter(run_directory)
    writer.record("run-started")
    writer.record(JOURNAL_EVENT, entry={"what": "over"}, job=1)
    journal = open_journal(tmp_path, record=writer.record)
    journal.write("attempt", number=0, ranks=1, token=journal.token)
    for step in range(1, 2001):
        record_save(journal, step, f"step_{step}.pt", FULL)
    writer.close()
    events = [event for event in run_directory.read_all_events() if event["type"] == JOURNAL_EVENT]
    assert len(events) < 350
    assert [event["entry"] for event in events if "job" in event] == [{"what": "over"}]
    own_events = [event for event in events if "job" not in event]
    reloaded = open_journal(tmp_path, own_events).history
    truncated = open_journal(tmp_path, own_events[:20]).history
    assert reloaded.get_newest_checkpoint().path == "/out/step_2000.pt"
    assert truncated.get_newest_checkpoint().save_group.step < 2000


def test_full_checkpoint_is_found_without_a_scan_of_later_weights(tmp_path, monkeypatch):
    journal = open_journal(tmp_path)
    journal.write("attempt", number=0, ranks=1, token=journal.token)
    record_save(journal, 1, "checkpoint.pt", FULL)
    for step in range(2, 1500):
        record_save(journal, step, f"weights_{step}.pt", WEIGHTS)
    assert journal.history.get_newest_checkpoint().path == "/out/checkpoint.pt"
    evaluated_groups, evaluate = [], checkpoint_index.build_checkpoints
    monkeypatch.setattr(
        checkpoint_index,
        "build_checkpoints",
        lambda group, rank_count: evaluated_groups.append(group) or evaluate(group, rank_count),
    )
    record_save(journal, 1500, "weights_1500.pt", WEIGHTS)
    assert journal.history.get_newest_checkpoint().path == "/out/checkpoint.pt"
    assert len(evaluated_groups) <= 3


LAYOUTS = {
    "numbered": ['f"out/checkpoint_{step:03}.pt"'],
    "one name": ['"out/last.pt"'],
    "with a metric": ['f"out/seed1-epoch={step // 20}-step={step}-loss={1 / step:.3f}.ckpt"'],
    "directories": ['f"out/step_{step}/model.pt"', 'f"out/step_{step}/rng_state_0.pt"'],
}


def run_until_step_55(job, layout):
    job = job(f"""
        toy = Toy().load(os.environ.get("LAUNCHPAD_CHECKPOINT"))
        for step in toy.train(60):
            for index, path in enumerate([{", ".join(LAYOUTS[layout])}]):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                torch.save(torch.get_rng_state() if index else toy.state(), path)
    """)
    job.attempt(die=55)
    return job


def truncate_journal(job, fraction):
    entries = [event for event in job.events if event["type"] == JOURNAL_EVENT]
    lost_ids = set(map(id, entries[int(len(entries) * fraction) :]))
    job.events[:] = [event for event in job.events if id(event) not in lost_ids]
    job.lose_supervisor()


@pytest.mark.parametrize("fraction", [0, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lost_tail_resumes_from_the_newest_checkpoint_on_disk(job, layout, fraction):
    job = run_until_step_55(job, layout)
    truncate_journal(job, fraction)
    job.run_to_end()
    assert job.steps_run() == [*range(1, 56), *range(51, 61)]


def test_lost_tail_is_found_if_the_leader_recorded_the_saves_late(job):
    job = run_until_step_55(job, "numbered")
    for event in job.events:
        if event["type"] == JOURNAL_EVENT:
            event["entry"]["at"] += 60
    truncate_journal(job, 0.5)
    assert job.prepare().step == 50


def test_corrupt_unrecorded_checkpoint_is_quarantined(job):
    job = run_until_step_55(job, "directories")
    os.truncate(job.directory / "out/step_50/model.pt", 100)
    truncate_journal(job, 0.5)
    assert job.prepare().step == 40
    assert job.set_aside() == ["step_50.1.aside"]


def test_another_runs_checkpoints_are_not_adopted(job):
    job = run_until_step_55(job, "with a metric")
    newest = next(job.directory.glob("out/*step=50*"))
    newest.with_name("seed2-epoch=4-step=90-loss=0.001.ckpt").write_bytes(newest.read_bytes())
    later = newest.with_name("seed1-epoch=4-step=90-loss=0.001.ckpt")
    later.write_bytes(newest.read_bytes())
    job.events.append({"type": "run-ended", "time": later.stat().st_mtime})
    os.utime(later, (0, later.stat().st_mtime + 60))
    truncate_journal(job, 0.5)
    assert job.prepare().path == str(newest)
