"""Goodput accounting, checked against a script's own timestamps and against synthetic histories."""

import json
import math
import time

import pytest
from harness import ROOT, TOY, blame
from hypothesis import given
from hypothesis import strategies as st

from launchpad.record.checkpoint_interval import compute_expected_loss, compute_optimal_interval_s
from launchpad.record.formatting import format_report
from launchpad.record.goodput import build_timeline
from launchpad.record.report import build_report, override_state
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import RunWriter


def test_goodput_matches_the_scripts_timestamps(recovered_run):
    report = json.loads(recovered_run.workspace.cli("report", "--json", check=True).stdout)
    assert blame(report) == [("killed", [1]), ("rank-stalled", [1]), (None, [])]
    lines = (recovered_run.workspace.path / "timestamps").read_text().splitlines()
    timestamps = {
        (int(a), phase, int(step)): float(t) for a, phase, step, t in map(str.split, lines)
    }
    began, saved = (
        [timestamps[n, "began", 30 * n] for n in range(3)],
        [(n, 30 * n + 30) for n in range(3)],
    )
    save_began = [timestamps[n, "save-began", step] for n, step in saved]
    save_ended = [timestamps[n, "save-ended", step] for n, step in saved]
    faults = [timestamps[0, "crash", 59], timestamps[1, "hang", 89]]
    expected = {
        "training": sum(save_began) - sum(began),
        "saving": sum(save_ended) - sum(save_began),
        "redone": sum(faults) - sum(save_ended[:2]),
        "recovery": sum(began[1:]) - sum(faults),
        "startup": began[0] - report["started"],
    }
    goodput = report["goodput"]
    seconds = goodput["seconds"]
    assert sum(seconds.values()) == pytest.approx(report["ended"] - report["started"], abs=0.01)
    assert goodput["share"] == pytest.approx(expected["training"] / goodput["wall_s"], rel=0.05)
    measured = seconds | {"recovery": seconds["detection"] + seconds["restart"]}
    print({part: (round(expected_s, 3), measured[part]) for part, expected_s in expected.items()})
    assert {part: measured[part] for part in expected} == pytest.approx(expected, rel=0.05)
    # The script cannot observe detection: it is the watchdog's last stall event, and immediate for
    # the crash.
    detected_at = report["attempts"][1]["stalls"][-1]["time"]
    assert seconds["detection"] == pytest.approx(detected_at - faults[1], rel=0.05)
    text = recovered_run.workspace.cli("report", check=True).stdout
    assert f"goodput: {goodput['share']:.1%}" in text
    assert "Insufficient data, with 2 failures" in text


def test_a_killed_supervisor_leaves_its_progress_for_the_resumed_run(launch, workspace):
    run = launch("--no-standby", TOY, "--hold-at=7")
    held_at = run.wait_for_event("checkpoint")["time"]
    run.wait(
        lambda: run.folder.read_live_status().get("time", 0) > held_at + 1, "a live status update"
    )
    run.process.kill()
    workspace.wait_until_no_processes()
    seen_at, before = run.folder.read_live_status()["time"], run.report()["goodput"]["seconds"]
    (workspace.path / "go").touch()
    after = workspace.start("resume").finish()["goodput"]["seconds"]
    assert after["redone"] == before["redone"] == pytest.approx(seen_at - held_at, abs=0.2)
    resumed_at = run.events("run-resumed")[0]["time"]
    assert after["stopped"] == pytest.approx(resumed_at - seen_at, abs=0.01)


class RunBuilder:
    """Builds a synthetic event log. An attempt takes 10 s to start, a step 1 s, and a save 2 s."""

    def __init__(self, path):
        self.run_directory = RunDirectory(path)
        self.now, self.attempt_number, self.events = 1000.0, -1, []

    def add(self, type, after=0, **fields):
        self.now += after
        self.events.append(
            {"type": type, "time": self.now, "attempt": self.attempt_number, **fields}
        )
        return self

    def start(self, after=0, by_hand=False, **spec):
        return self.add("run-resumed", after, by_hand=by_hand, spec=spec)

    def attempt(self, step=0, reads_checkpoint=True, **fields):
        self.attempt_number, self.step, self.steps, self.saves = self.attempt_number + 1, step, 0, 0
        path = f"ckpt-{step}" if step else None
        self.add("attempt-started", resumed_from=path, resumed_step=step or None, **fields)
        self.now += 10
        return (
            self.add("checkpoint-resumed", path=path, step=step)
            if step and reads_checkpoint
            else self
        )

    def train(self, steps):
        if not self.steps:
            self.add("first-step", 1).now -= 1
        self.now, self.step, self.steps = self.now + steps, self.step + steps, self.steps + steps
        return self

    def save(self, path=None):
        self.saves += 1
        return self.add(
            "checkpoint", 2, path=path or f"ckpt-{self.step}", step=self.step, seconds=2
        )

    @property
    def progress(self):
        return {"worked": self.now, "steps": self.steps, "saving_s": 2 * self.saves}

    def end(self, cause=None, detection_s=0, action="restart", **fields):
        noticed = self.now + detection_s
        progress = self.progress | {"until": self.now, "noticed": noticed} | fields
        self.add("progress", detection_s + 1, **progress)
        self.add("attempt-ended", diagnosis=cause and {"cause": cause, "ranks": []})
        return self.add("decision", action=action, reason="") if cause else self

    def kill_supervisor(self, after):
        """Add the progress of a killed supervisor, as the next writer finds it in live.json."""
        return self.add("last-seen", after, seen=self.now, progress=self.progress)

    def end_lost_attempt(self):
        self.add("attempt-ended", diagnosis={"cause": "node-lost", "ranks": []})
        return self.add("decision", action="restart", reason="")

    def end_run(self, state="succeeded"):
        return self.add("run-ended", state=state)

    def report(self):
        self.run_directory.event_log.write_text("".join(json.dumps(e) + "\n" for e in self.events))
        return build_report(self.run_directory)


def get_part_seconds(report):
    return {part: round(s) for part, s in report["goodput"]["seconds"].items() if round(s)}


def add_first_attempt(builder, **spec):
    """Save at steps 100 and 200, and continue to step 230."""
    return builder.start(**spec).attempt().train(100).save().train(100).save().train(30)


def add_final_attempt(builder, step, **options):
    return builder.attempt(step, **options).train(300 - step).end().end_run()


# Besides 300 s of training, 4 s of saving, 10 s of start-up and 1 s of finishing.
HISTORIES = {
    "crash": (
        lambda s: add_final_attempt(add_first_attempt(s).end("killed"), 200),
        {"redone": 30, "restart": 11},
    ),
    "hang": (
        lambda s: add_final_attempt(add_first_attempt(s).end("rank-stalled", 120), 200),
        {"redone": 30, "detection": 120, "restart": 11},
    ),
    "older checkpoint": (
        lambda s: add_final_attempt(add_first_attempt(s).end("non-finite-loss"), 100),
        {"redone": 130, "restart": 11},
    ),
    "older than the last attempt's own": (
        lambda s: add_final_attempt(
            add_first_attempt(s).end("killed").attempt(200).train(20).end("killed"), 100
        ),
        {"redone": 150, "restart": 22},
    ),
    "a failure to load": (
        lambda s: add_final_attempt(
            add_first_attempt(s).end("killed").attempt(200).end("corrupt-checkpoint"), 100
        ),
        {"redone": 130, "restart": 22},
    ),
    "from scratch": (
        lambda s: add_final_attempt(add_first_attempt(s).end("killed"), 0),
        {"redone": 230, "restart": 11},
    ),
    "the checkpoint is offered, and ignored": (
        lambda s: (
            add_first_attempt(s, restart_from_scratch=True)
            .end("killed")
            .attempt(200, reads_checkpoint=False)
            .train(300)
            .end()
            .end_run()
        ),
        {"redone": 230, "restart": 11},
    ),
    "resumed by hand": (
        lambda s: add_final_attempt(
            add_first_attempt(s).end().end_run("cancelled").start(5000, by_hand=True), 200
        ),
        {"redone": 30, "restart": 10, "stopped": 5000, "finishing": 2},
    ),
    "a killed supervisor, resumed by hand": (
        lambda s: add_final_attempt(
            add_first_attempt(s).kill_supervisor(5000).start(by_hand=True).end_lost_attempt(), 200
        ),
        {"redone": 30, "restart": 10, "stopped": 5000},
    ),
    "a killed supervisor, brought back by the scheduler": (
        lambda s: add_final_attempt(
            add_first_attempt(s).kill_supervisor(500).start().end_lost_attempt(), 200
        ),
        {"redone": 30, "restart": 10, "queueing": 500},
    ),
    "a killed supervisor, submitted again": (
        lambda s: add_final_attempt(
            add_first_attempt(s).kill_supervisor(500).add("submitted").start(70).end_lost_attempt(),
            200,
        ),
        {"redone": 30, "restart": 10, "stopped": 500, "queueing": 70},
    ),
    "a save that the record missed": (
        lambda s: add_final_attempt(
            add_first_attempt(s).kill_supervisor(500).start().end_lost_attempt(), 230
        ),
        {"restart": 10, "queueing": 500},
    ),
    "a requeue with a last save": (
        lambda s: add_final_attempt(
            add_first_attempt(s.add("submitted").add("", 60))
            .save()
            .end("preempted")
            .end_run("queued")
            .start(900),
            230,
        ),
        {"saving": 6, "restart": 11, "queueing": 960},
    ),
    "two jobs of one wrapped command": (
        lambda s: (
            add_first_attempt(s).end().attempt(job=1, continued=True).train(70).end().end_run()
        ),
        {"startup": 20, "finishing": 2},
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_parts_sum_to_the_wall_time(name, tmp_path):
    build_history, expected_overheads = HISTORIES[name]
    builder = build_history(RunBuilder(tmp_path))
    report = builder.report()
    assert (
        get_part_seconds(report)
        == {"training": 300, "saving": 4, "startup": 10, "finishing": 1} | expected_overheads
    )
    assert report["goodput"]["wall_s"] == builder.now - 1000


def test_a_run_that_failed_keeps_only_what_it_saved(tmp_path):
    report = (
        add_first_attempt(RunBuilder(tmp_path))
        .end("disk-full", action="stop")
        .end_run("failed")
        .report()
    )
    assert get_part_seconds(report) == {
        "training": 200,
        "saving": 4,
        "redone": 30,
        "startup": 10,
        "finishing": 1,
    }


@pytest.mark.parametrize("is_stuck", [False, True])
def test_running_attempt_counts_unsaved_work_as_training(tmp_path, is_stuck):
    builder = RunBuilder(tmp_path)
    builder.now = time.time() - 1000
    add_first_attempt(builder).report()
    writer = RunWriter(builder.run_directory)
    writer.write_live_status(
        attempt=0, progress=builder.progress | ({"until": builder.now} if is_stuck else {})
    )
    seconds = build_report(builder.run_directory)["goodput"]["seconds"]
    writer.close()
    since_s = time.time() - builder.now
    expected = (230, since_s, 0) if is_stuck else (230 + since_s, 0, 0)
    assert (seconds["training"], seconds["detection"], seconds["redone"]) == pytest.approx(
        expected, rel=0.02
    )


def test_submission_time_known_only_to_the_client_counts_as_queueing(tmp_path):
    report = add_final_attempt(add_first_attempt(RunBuilder(tmp_path)).end("killed"), 200).report()
    early = override_state(report | {"submissions": [400]}, "succeeded", None)
    assert get_part_seconds(early) == get_part_seconds(report) | {"queueing": 600}
    assert get_part_seconds(
        override_state(report | {"submissions": [1050]}, "succeeded", None)
    ) == get_part_seconds(report)


def test_a_queued_run_has_no_goodput_yet(tmp_path):
    report = RunBuilder(tmp_path).add("submitted").report()
    assert (report["goodput"]["share"], list(get_part_seconds(report))) == (None, ["queueing"])
    assert "goodput: unknown" in format_report(report)


def test_record_without_progress_events_is_reported_as_inexact(tmp_path):
    lines = (ROOT / "tests" / "records" / "format-1" / "events.jsonl").read_text().splitlines(True)
    (tmp_path / "events.jsonl").write_text("".join(e for e in lines if '"progress"' not in e))
    report = build_report(RunDirectory(tmp_path))
    assert report["goodput"]["wall_s"] == pytest.approx(report["seconds"], abs=0.01)
    assert "detection counts as redone work" in format_report(report)


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans(), st.integers(0, 3), st.integers(0, 9))))
def test_training_time_equals_the_final_step_count_for_any_history(tmp_path_factory, attempts):
    builder, saved = RunBuilder(tmp_path_factory.getbasetemp()).start(), [0]
    for steps, saves, detection_s, rollback in attempts:
        del saved[max(len(saved) - rollback // 4, 1) :]
        builder.attempt(saved[-1]).train(steps + 2)
        if saves:
            saved.append(builder.save().step)
        builder.train(steps)
        if detection_s:
            builder.end("killed", detection_s)
        else:
            builder.kill_supervisor(9).start().end_lost_attempt()
    report = builder.attempt(saved[-1]).train(5).end().end_run().report()
    assert report["goodput"]["seconds"]["training"] == pytest.approx(builder.step)
    assert sum(report["goodput"]["seconds"].values()) == pytest.approx(builder.now - 1000)
    assert all(span.start < span.end for span in build_timeline(report, builder.now))


@given(st.floats(0.01, 1000), st.floats(20, 1e5))
def test_optimal_interval_minimizes_the_expected_loss(save_s, ratio):
    between_s = save_s * ratio
    best_s = compute_optimal_interval_s(save_s, between_s)
    assert best_s == pytest.approx(math.sqrt(2 * save_s * between_s), rel=0.11)
    for factor in (0.95, 1.05):
        assert compute_expected_loss(best_s, save_s, between_s) < compute_expected_loss(
            best_s * factor, save_s, between_s
        )


@pytest.mark.parametrize(
    ("failures", "fields", "basis", "expected_text"),
    [
        (0, {}, "no-failures", "no failure has interrupted"),
        (3, {"has_last_save": True}, "no-failures", "no failure has interrupted"),
        (1, {}, "few-failures", "Insufficient data, with 1 failure."),
        (3, {"saving_s": 0}, "unmeasured-saves", "their cost is unknown"),
        # sqrt(2 x 2 s x 2505 s) is 100 s, and Daly takes off two thirds of a save.
        (3, {}, "enough", "Save every 99 s (99 steps)."),
    ],
)
def test_interval_advice_states_its_basis(tmp_path, failures, fields, basis, expected_text):
    builder = RunBuilder(tmp_path).start()
    for n in range(failures):
        builder.attempt(2500 * n).train(2500).save().end("killed", **fields)
    report = builder.attempt(2500 * failures).train(7).save().end(**fields).end_run().report()
    assert report["goodput"]["checkpoint_interval"]["basis"] == basis
    assert expected_text in format_report(report)
