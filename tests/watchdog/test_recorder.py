"""The flight recorder of torch 2.15+ and the legacy one, and process group timeouts."""

from pathlib import Path

import pytest
from harness import blame, middle_python

from launchpad.watchdog.flight_recorder import get_collective_signatures, read_recorder

JOBS = Path(__file__).parent / "scripts" / "recorder_jobs.py"
OPTIONS = ("--nproc-per-node=2", "--no-standby")
GROUPS = [{"name": "0", "ranks": [0, 1], "launched": 0}]


def get_location(label):
    lines = enumerate(JOBS.read_text().splitlines(), 1)
    return f"{JOBS}:{next(number for number, line in lines if line.endswith(f'# line: {label}'))}"


def make_entry(name, sequence_number, op_id, record_id, **fields):
    return {
        "profiling_name": name,
        "process_group": ["0", "default_pg"],
        "pg_id": 0,
        "collective_seq_id": sequence_number,
        "op_id": op_id,
        "record_id": record_id,
        "retired": True,
        **fields,
    }


def test_mismatch_on_nccl2_is_confirmed_with_both_call_sites(launch):
    run = launch(*OPTIONS, "--max-restarts=0", JOBS, "mismatch_on_nccl2")
    report = run.finish(exit_code=1)
    assert blame(report) == [("collective-mismatch", [0, 1])]
    summary = report["attempts"][0]["diagnosis"]["summary"]
    assert f"rank 0 waits in all_reduce #21 at {get_location('all_reduce')}" in summary
    assert f"rank 1 waits in barrier #21 at {get_location('barrier')}" in summary
    assert report["attempts"][0]["warnings"] == []


def test_completed_mismatch_on_nccl2_is_a_warning(launch):
    report = launch(*OPTIONS, JOBS, "completed_mismatch_on_nccl2").finish()
    (warning,) = report["attempts"][0]["warnings"]
    assert "all_reduce of 2 Int on rank 1" in warning["text"]


def test_mismatch_is_confirmed_with_the_legacy_recorder(launch):
    script = JOBS.with_name("hangs.py")
    options = (f"--python={middle_python()}", "--max-restarts=0")
    run = launch(*OPTIONS, *options, script, "collective_on_rank_0_only")
    assert blame(run.finish(exit_code=1)) == [("collective-mismatch", [0, 1])]


def test_raised_timeout_is_respected(launch):
    assert blame(launch(*OPTIONS, JOBS, "raise_timeout").finish()) == [(None, [])]


def test_lowered_timeout_is_explained_with_the_missing_rank(launch):
    report = launch(*OPTIONS, "--max-restarts=0", JOBS, "lower_timeout").finish(exit_code=1)
    assert blame(report) == [("collective-timeout", [0])]
    assert report["attempts"][0]["diagnosis"]["place"] == get_location("sleep")


def test_empty_recorder_causes_one_warning(launch, workspace):
    run = launch(*OPTIONS, JOBS, "train_until_released", env={"TORCH_FR_BUFFER_SIZE": "0"})
    run.wait_for_event("warning", topic="capability:flight-recorder")
    (workspace.path / "go").touch()
    (warning,) = run.finish()["attempts"][0]["warnings"]
    assert "the backend gloo has run collectives but recorded none" in warning["text"]


def test_rank_that_waits_for_data_before_the_first_step_is_not_ended(launch, workspace):
    run = launch(*OPTIONS, "--idle-timeout=3", JOBS, "wait_for_data")
    run.wait_for_output("launchpad waits, as no step was taken yet")
    (workspace.path / "go").touch()
    assert blame(run.finish()) == [(None, [])]


def test_buffers_of_one_group_are_merged_by_operation_id():
    entries = [
        make_entry("gloo:barrier", 2, op_id=1, record_id=0, retired=False),
        make_entry("gloo:all_gather", 4, op_id=3, record_id=1, retired=False),
        make_entry("nccl2:broadcast", 1, op_id=0, record_id=0),
        make_entry("nccl2:all_reduce", 3, op_id=2, record_id=1),
    ]
    recorded = read_recorder(GROUPS, entries)
    (pending,) = recorded.pending
    assert recorded.last_sequence_numbers == {"0/0": 4}
    assert (pending.name, pending.on_gpu, pending.is_comparable) == ("barrier", False, True)
    assert [sequence_number for _, sequence_number, _ in get_collective_signatures(entries)] == [
        1,
        3,
    ]


def test_legacy_backends_of_one_group_are_not_compared():
    """Rank 0's gloo #1 against rank 1's NCCL #1 would confirm a mismatch in a healthy job."""
    entries = [
        make_entry("gloo:barrier", 1, op_id=1, record_id=0, retired=False),
        make_entry("nccl:all_reduce", 7, op_id=7, record_id=6),
    ]
    recorded = read_recorder(GROUPS, entries)
    assert (recorded.last_sequence_numbers, recorded.pending[0].is_comparable) == ({}, False)


@pytest.mark.parametrize(("backend", "is_comparable"), [("gloo", True), ("nccl2", False)])
def test_pending_receive_hides_no_gloo_collective(backend, is_comparable):
    entries = [
        make_entry(f"{backend}:recv 0<-1", 0, op_id=0, record_id=0, retired=False, is_p2p=True),
        make_entry(f"{backend}:barrier", 1, op_id=1, record_id=1, retired=False),
    ]
    (pending,) = read_recorder(GROUPS, entries).pending
    assert (pending.name == "barrier", pending.is_comparable) == (is_comparable, is_comparable)


def test_entries_of_a_destroyed_group_are_ignored():
    entries = [
        make_entry("nccl2:barrier", 9, op_id=8, record_id=0, retired=False),
        make_entry("nccl2:all_reduce", 1, op_id=0, record_id=1, pg_id=1),
    ]
    recorded = read_recorder(GROUPS, entries)
    assert (recorded.last_sequence_numbers, recorded.pending) == ({"0/0": 1}, ())
