"""The watchdog's pure logic, in cases that gloo cannot produce: NCCL states and random waits."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.host.memory import HostMemory
from launchpad.watchdog.flight_recorder import compress_ranks, read_recorder
from launchpad.watchdog.formatting import describe_stall
from launchpad.watchdog.memory_monitor import MemoryMonitor
from launchpad.watchdog.observations import (
    Collective,
    Frame,
    HostActivity,
    Inspection,
    RankInspection,
)
from launchpad.watchdog.stall_analysis import analyze_stall
from launchpad.watchdog.stall_policy import (
    Stall,
    StallHistory,
    StallLimits,
    evaluate_stall,
    explain_collective_timeout,
    should_report,
)

GB = 2**30
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
WORLD = {"0/0": ((0, 3, 1),)}


def make_nccl_waiter(rank, name="all_reduce", sequence_number=5, **overrides):
    """The CPU has continued past the collective at line 80, and spins in `.item()` at line 90."""
    pending = Collective(
        "0/0", sequence_number, name, on_gpu=True, launched_at=Frame("step", "train.py", 80)
    )
    fields = {"stack": (Frame("main", "train.py", 90),), "source_line": "print(loss.item())"}
    fields |= {"pending": (pending,), "last_sequence_numbers": {"0/0": sequence_number}}
    return RankInspection(
        rank, "host", "running", on_gpu=True, has_recorder=True, **fields | overrides
    )


def make_absent_rank(rank, **overrides):
    return RankInspection(
        rank,
        "host",
        stack=(Frame("load_image", "data.py", 41),),
        last_sequence_numbers={"0/0": 4},
        **overrides,
    )


def make_analysis(inspections, groups=WORLD, active_ranks=(), busy_gpu_count=None, traffic_bytes=0):
    spinning = [inspection.rank for inspection in inspections if inspection.state == "running"]
    later = [
        replace(inspection, cpu_s=1.0)
        if inspection.rank in (*spinning, *active_ranks)
        else inspection
        for inspection in inspections
    ]
    host = HostActivity(
        traffic_bytes, 0, len(spinning) if busy_gpu_count is None else busy_gpu_count
    )
    before = Inspection(
        0,
        {inspection.rank: inspection for inspection in inspections},
        groups,
        {"host": HostActivity()},
    )
    return analyze_stall(
        before,
        Inspection(
            1, {inspection.rank: inspection for inspection in later}, groups, {"host": host}
        ),
    )


def make_stall(analysis, seconds, **overrides):
    idle_s = seconds if analysis.is_idle else 0
    return replace(
        Stall(analysis, seconds, seconds, idle_s, 0, 0.5, True, True, True, 3), **overrides
    )


def evaluate_after(seconds, analysis, history=None, **overrides):
    termination = evaluate_stall(
        make_stall(analysis, seconds, **overrides), StallLimits(120), history or StallHistory()
    )
    return termination and (termination.cause, termination.ranks, termination.is_suspected)


def test_spinning_nccl_ranks_wait_at_the_line_of_their_collective():
    analysis = make_analysis([make_nccl_waiter(0), make_nccl_waiter(1), make_absent_rank(2)])
    assert describe_stall(analysis) == (
        "ranks 0-1 wait in all_reduce #5 at train.py:80; "
        "rank 2 has not entered it, and is idle in load_image at data.py:41"
    )
    assert evaluate_after(119, analysis) is None
    assert evaluate_after(120, analysis) == ("rank-stalled", (2,), True)
    assert evaluate_after(120, analysis, StallHistory(longest_stall_s=60)) is None


@pytest.mark.parametrize(
    "activity", [{"active_ranks": [2]}, {"busy_gpu_count": 3}, {"traffic_bytes": 10**7}]
)
def test_any_activity_defers_to_the_process_group_timeout(activity):
    analysis = make_analysis(
        [make_nccl_waiter(0), make_nccl_waiter(1), make_absent_rank(2)], **activity
    )
    assert evaluate_after(10**6, analysis) is None
    termination = explain_collective_timeout(make_stall(analysis, 600))
    assert (termination.cause, termination.ranks, termination.is_suspected) == (
        "collective-timeout",
        (2,),
        False,
    )


def test_short_idle_timeout_suspects_a_stopped_rank_only_if_the_job_can_resume():
    analysis = make_analysis(
        [make_nccl_waiter(0), make_nccl_waiter(1), make_absent_rank(2, state="stopped")]
    )

    def is_suspected(seconds, idle_timeout_s, can_resume=True):
        stall = make_stall(analysis, seconds, stopped_s=seconds, can_resume=can_resume)
        termination = evaluate_stall(stall, StallLimits(idle_timeout_s), StallHistory())
        return termination and termination.is_suspected

    assert [is_suspected(29, 120), is_suspected(30, 120)] == [None, False]
    assert [is_suspected(4, 20), is_suspected(5, 20)] == [None, True]
    assert [is_suspected(19, 20, can_resume=False), is_suspected(20, 20, can_resume=False)] == [
        None,
        False,
    ]


def test_all_ranks_in_the_first_collective_is_an_initialization_hang():
    analysis = make_analysis([make_nccl_waiter(rank, sequence_number=1) for rank in range(3)])
    startup_state = {"has_trained": False, "has_communicated": False, "can_resume": False}
    assert evaluate_after(120, analysis, **startup_state) == ("comms-init-hang", (), True)
    assert evaluate_after(120, analysis) == ("collective-timeout", (), True)
    assert evaluate_after(120, analysis, can_resume=False) is None


def make_rank_in_call(rank, function):
    return RankInspection(
        rank, "host", stack=(Frame(function, C10D, 1), Frame("main", "train.py", 9))
    )


@pytest.mark.parametrize("can_resume", [False, True])
@pytest.mark.parametrize(
    ("inspections", "is_ended"),
    [
        ([make_rank_in_call(rank, "init_process_group") for rank in range(3)], True),
        ([make_rank_in_call(rank, "barrier") for rank in range(3)], True),
        (
            [make_rank_in_call(rank, "init_process_group") for rank in range(2)],
            False,
        ),  # one has not joined
        (
            [make_rank_in_call(0, "barrier"), make_rank_in_call(1, "barrier"), make_absent_rank(2)],
            False,
        ),
        (
            [
                make_rank_in_call(0, "barrier"),
                make_rank_in_call(1, "barrier"),
                make_rank_in_call(2, "new_group"),
            ],
            False,
        ),
        ([make_rank_in_call(rank, "recv") for rank in range(3)], False),
        ([make_nccl_waiter(0), make_nccl_waiter(1), make_absent_rank(2)], False),
    ],
)
def test_before_the_first_step_all_ranks_must_be_in_the_same_call(
    inspections, is_ended, can_resume
):
    state = {"has_trained": False, "has_communicated": False, "can_resume": can_resume}
    assert bool(evaluate_after(10**4, make_analysis(inspections), **state)) == is_ended


@pytest.mark.parametrize(
    ("third_inspection", "expected_ranks"),
    [
        (make_nccl_waiter(2, "broadcast"), (2,)),
        (RankInspection(2, state="exited"), (2,)),
        (make_nccl_waiter(2, "all_reduce_barrier"), None),
        (make_nccl_waiter(2, "broadcast", last_sequence_numbers={}), None),
        (make_absent_rank(2), None),
    ],
)
def test_only_a_mismatch_or_an_exited_member_confirms_a_deadlock(third_inspection, expected_ranks):
    deadlock = make_analysis([make_nccl_waiter(0), make_nccl_waiter(1), third_inspection]).deadlock
    assert (deadlock and deadlock.ranks) == expected_ranks


def test_mismatch_is_not_confirmed_while_a_member_may_still_enter():
    assert (
        make_analysis(
            [make_nccl_waiter(0), make_nccl_waiter(1, "broadcast"), make_absent_rank(2)]
        ).deadlock
        is None
    )


@pytest.mark.parametrize("unusual_fields", [{"is_p2p": True}, {"profiling_name": "nccl:coalesced"}])
def test_numbers_are_not_compared_in_a_group_with_p2p_or_coalesced_work(unusual_fields):
    entry = {
        "process_group": ["0", ""],
        "collective_seq_id": 1,
        "profiling_name": "nccl:all_reduce",
    }
    entries = [
        {**entry, "record_id": 0, "retired": True, **unusual_fields},
        {**entry, "record_id": 1},
    ]
    recorded = read_recorder([{"name": "0", "ranks": [0, 1], "launched": 1}], entries)
    assert (recorded.last_sequence_numbers, recorded.pending[0].is_comparable) == ({}, False)


@given(st.data())
def test_cycle_is_confirmed_exactly_when_ranks_can_never_continue(data):
    """Each rank waits in the first collective of one group, or is free to enter all its groups."""
    ranks = range(5)
    members = data.draw(
        st.lists(st.sets(st.sampled_from(ranks), min_size=2), min_size=1, max_size=4)
    )
    groups = {f"{n}/0": sorted(group) for n, group in enumerate(members)}
    groups_by_rank = {rank: [name for name in groups if rank in groups[name]] for rank in ranks}
    waits_in = {
        rank: data.draw(st.sampled_from([None, *groups_by_rank[rank], *groups_by_rank[rank]]))
        for rank in ranks
    }

    blocked = {rank: name for rank, name in waits_in.items() if name}
    for _ in ranks:
        ready = {n for n in groups if all(blocked.get(rank, n) == n for rank in groups[n])}
        blocked = {rank: name for rank, name in blocked.items() if name not in ready}

    def make_inspection(rank, name):
        sequence_numbers = {group: int(group == name) for group in groups_by_rank[rank]}
        if name is None:
            return replace(make_absent_rank(rank), last_sequence_numbers=sequence_numbers)
        pending = (Collective(name, 1, "all_reduce", is_latest=True),)
        return RankInspection(
            rank,
            stack=(Frame("all_reduce", C10D, 1),),
            pending=pending,
            last_sequence_numbers=sequence_numbers,
        )

    rank_ranges = {name: compress_ranks(group) for name, group in groups.items()}
    deadlock = make_analysis(
        [make_inspection(*pair) for pair in waits_in.items()], rank_ranges
    ).deadlock
    assert bool(deadlock) == bool(blocked)
    assert not deadlock or set(deadlock.ranks) <= set(blocked)


def test_stall_that_ended_before_is_reported_again_only_if_it_lasts_longer():
    analysis, history = (
        make_analysis([make_nccl_waiter(0), make_nccl_waiter(1), make_absent_rank(2)]),
        StallHistory(),
    )
    assert not should_report(make_stall(analysis, 9), StallLimits(120), history)
    assert should_report(make_stall(analysis, 10), StallLimits(120), history)
    assert not should_report(make_stall(analysis, 10, median_gap_s=8), StallLimits(120), history)
    history.record_stall(analysis.code_locations, 60)
    assert not should_report(make_stall(analysis, 100), StallLimits(120), history)
    assert should_report(make_stall(analysis, 200), StallLimits(120), history)


def collect_warnings(get_size, seconds):
    monitor, warnings = MemoryMonitor(HostMemory(32 * GB, "the machine's RAM", 0, 0), 0), []
    for now in range(seconds):
        size = int(get_size(now))
        host = HostMemory(32 * GB, "the machine's RAM", 32 * GB - size, 0)
        warnings.append(monitor.update(now, host, {0: size, 1: 1}, {0: "evaluate"}, 0, True))
    return [warning.text for warning in warnings if warning]


def test_steady_growth_is_forecast_and_a_step_or_a_sawtooth_is_not():
    assert collect_warnings(lambda now: 24 * GB + now * GB / 50, 30)[0] == (
        "rank 0 grows 1.2 GB/min in evaluate(); host RAM reaches 32 GB, the machine's RAM, "
        "in about 7 min"
    )
    assert collect_warnings(lambda now: 8 * GB + now * GB / 1200, 1000)
    assert not collect_warnings(lambda now: 28 * GB if now > 20 else GB, 1000)
    assert not collect_warnings(lambda now: 20 * GB + now % 3 * GB, 1000)


def test_filling_shm_causes_one_warning():
    monitor = MemoryMonitor(HostMemory(GB, "", 0, 0), 0)
    (warning,) = filter(None, (monitor.update_shm(now, now * 2**20, 2**26) for now in range(64)))
    assert "of 64 MB, and full in about 58 s" in warning.text
