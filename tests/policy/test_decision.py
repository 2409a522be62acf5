"""The action that follows a failure, and the state that a new leader replays."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.policy.actions import Finish, Requeue, Restart
from launchpad.policy.decision import RestartPolicy, decide_next_action
from launchpad.policy.events import NetworkTested, decode_run_event
from launchpad.policy.failure import Failure
from launchpad.policy.run_state import AttemptState, RunState
from launchpad.serialization import decode_record, encode_record

KILLED = Failure("killed", has_trained=True)
INIT_HANG = Failure("comms-init-hang")
BAD_GPU = Failure("gpu-hardware", host="node2")
CORRUPT = Failure("corrupt-checkpoint", "train.py:3", resumed_from="step-20.pt")
CONFIRMED = NetworkTested(("node2",), "node2 fails every all-reduce")
SUSPECTED = NetworkTested(("node2",))
SLURM = {"requeues_whole_job": True}


@pytest.mark.parametrize(
    ("failure", "network_test", "options", "expected_type", "expected_hosts"),
    [
        (KILLED, None, {}, Restart, ()),
        (KILLED, None, SLURM, Restart, ()),
        (KILLED, None, {"is_observe_only": True}, Finish, ()),
        (replace(KILLED, unkillable_ranks=(1,)), None, {}, Finish, ()),
        (replace(KILLED, rerun_blocker="several jobs"), None, {}, Finish, ()),
        (replace(KILLED, has_lost_nodes=True), None, SLURM, Requeue, ()),
        (replace(KILLED, next_resume_method="try again"), None, {"max_restarts": 0}, Restart, ()),
        (Failure("preempted"), None, {}, Restart, ()),
        (Failure("preempted"), None, SLURM, Requeue, ()),
        (BAD_GPU, None, {}, Restart, ()),
        (BAD_GPU, None, SLURM, Requeue, ("node2",)),
        (INIT_HANG, SUSPECTED, {}, Restart, ()),
        (INIT_HANG, SUSPECTED, SLURM, Requeue, ("node2",)),
        (INIT_HANG, CONFIRMED, {}, Finish, ()),
        (INIT_HANG, CONFIRMED, SLURM, Requeue, ("node2",)),
        (Failure("network-interface"), CONFIRMED, SLURM, Requeue, ("node2",)),
        (INIT_HANG, replace(CONFIRMED, bad_hosts=()), SLURM, Finish, ()),
        (INIT_HANG, CONFIRMED, SLURM | {"max_restarts": 0}, Finish, ()),
        (INIT_HANG, CONFIRMED, SLURM | {"is_observe_only": True}, Finish, ()),
    ],
)
def test_next_action(catalogue, failure, network_test, options, expected_type, expected_hosts):
    state = RunState(attempt=AttemptState(failure=failure, network_test=network_test))
    action = decide_next_action(state, RestartPolicy(catalogue, **{"max_restarts": 3, **options}))
    assert (type(action), getattr(action, "excluded_hosts", ())) == (expected_type, expected_hosts)


def make_attempt_events(attempt_number, failure, job_number=0, change=None):
    return [
        {"type": "attempt-started", "attempt": attempt_number, "job": job_number},
        {"type": "attempt-ended"},
        {"type": "failure", "failure": encode_record(failure)},
        {"type": "decision", "failure": encode_record(failure), "change": change},
    ]


def test_rejected_checkpoint_belongs_to_one_job_until_that_job_starts():
    stored_events = make_attempt_events(1, CORRUPT, job_number=1, change="older-checkpoint")
    stored_events.append({"type": "attempt-started", "attempt": 2, "job": 0})
    assert RunState.replay(stored_events).checkpoint_rejections == {1: CORRUPT}
    stored_events.append({"type": "attempt-started", "attempt": 3, "job": 1})
    assert RunState.replay(stored_events).checkpoint_rejections == {}


def test_suspected_hang_location_survives_a_leader_restart():
    hang = Failure("rank-stalled", "train.py:5", is_suspected=True)
    assert RunState.replay(make_attempt_events(0, hang)).suspected_hang_locations == {"train.py:5"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"is_progress": False}, False), ({"is_progress": True}, True), ({}, True)],
)
def test_only_a_later_checkpoint_is_progress(fields, expected):
    stored_events = [{"type": "attempt-started", "attempt": 0}, {"type": "checkpoint", **fields}]
    assert RunState.replay(stored_events).attempt.has_progressed == expected


def test_resume_by_the_user_resets_the_limits_but_not_the_attempt_number():
    ended = {"type": "run-ended", "state": "failed", "reason": "no restart left", "exit_code": 1}
    stored_events = [*make_attempt_events(4, KILLED), ended]
    assert RunState.replay(stored_events).result.reason == "no restart left"
    resumed = RunState.replay([*stored_events, {"type": "run-resumed", "by_hand": True}])
    assert (resumed.result, resumed.failures, resumed.next_attempt) == (None, (), 5)


def test_unknown_stored_keys_are_ignored():
    assert decode_record(Failure, {**encode_record(KILLED), "from_a_newer_release": 1}) == KILLED


FAILURES = st.builds(
    Failure,
    cause=st.sampled_from(["killed", "preempted", "corrupt-checkpoint", "rank-stalled"]),
    location=st.sampled_from([None, "a.py:1"]),
    ranks=st.lists(st.integers(0, 3), max_size=2).map(tuple),
    unkillable_ranks=st.sampled_from([(), (1,)]),
    has_progressed=st.booleans(),
    is_suspected=st.booleans(),
)


@given(st.lists(st.tuples(FAILURES, st.integers(0, 2), st.booleans()), max_size=8))
def test_replaying_any_prefix_gives_the_live_state_and_decision(catalogue, attempts):
    policy, live_state, lines = RestartPolicy(catalogue, 3), RunState(), []

    def record_event(stored_event):
        nonlocal live_state
        live_state = live_state.apply(decode_run_event(stored_event))
        lines.append(json.dumps(stored_event))
        replayed_state = RunState.replay(map(json.loads, lines))
        assert replayed_state == live_state
        return replayed_state

    for attempt_number, (failure, job_number, is_progress) in enumerate(attempts):
        started, ended, observed, decided = make_attempt_events(attempt_number, failure, job_number)
        for stored_event in (started, {"type": "checkpoint", "is_progress": is_progress}, ended):
            record_event(stored_event)
        action = decide_next_action(record_event(observed), policy)
        assert action == decide_next_action(live_state, policy)
        record_event(decided | {"change": getattr(action, "change", None)})
    assert live_state.failures == tuple(failure for failure, _, _ in attempts)
