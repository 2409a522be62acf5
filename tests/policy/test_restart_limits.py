"""The restart rule of each cause, and the restart budget."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.policy.actions import Finish, Restart
from launchpad.policy.failure import HANG_CAUSES, Failure
from launchpad.policy.restart_limits import MAX_DELAY_S, check_restart_limits

UNCOUNTED_CAUSES = ["preempted", "time-limit", "node-lost"]
FATAL_CAUSES = [
    *("unused-parameters", "model-mismatch", "shm-exhausted", "network-interface", "hangup"),
    *("driver-mismatch", "gpu-assignment", "local-rank-argument", "disk-full"),
    "too-many-open-files",
]
KILL = Failure("killed", has_trained=True)
BUG = Failure("user-error", "train.py:8", has_trained=True)
EXIT = Failure("user-error", has_trained=True, exit_code=3)
NAN = Failure("non-finite-loss", "train.py:9", has_trained=True, resumed_from="step-20.pt")
SUSPECTED_HANG = Failure("rank-stalled", "train.py:5", is_suspected=True)
CORRUPT = Failure("corrupt-checkpoint", "train.py:3", resumed_from="step-20.pt")


def with_progress(failure):
    return replace(failure, has_progressed=True)


def get_outcome(decision):
    if isinstance(decision, Finish):
        return "stop"
    return decision.change or ("restart" if decision.is_counted else "free")


@pytest.mark.parametrize(
    ("failures", "max_restarts", "expected"),
    [
        *(([Failure(cause)] * 2, 0, "free") for cause in UNCOUNTED_CAUSES),
        *(([with_progress(Failure(cause))] * 50, 0, "free") for cause in UNCOUNTED_CAUSES),
        ([Failure("time-limit")] * 3, 3, "stop"),
        ([with_progress(Failure("time-limit"))] + [Failure("time-limit")] * 2, 3, "free"),
        ([Failure("preempted"), Failure("node-lost")] * 5, 3, "free"),
        ([Failure("preempted")] * 11, 3, "stop"),
        ([SUSPECTED_HANG] * 20 + [Failure("preempted")], 3, "free"),
        *(([with_progress(Failure(cause))], 3, "stop") for cause in FATAL_CAUSES),
        ([Failure("shm-exhausted", is_suspected=True)], 3, "restart"),
        ([Failure("port-in-use")], 3, "new-port"),
        ([Failure("port-in-use", "train.py:2")] * 2, 3, "stop"),
        ([Failure("comms-init-hang")], 3, "probe-comms"),
        ([CORRUPT], 3, "older-checkpoint"),
        ([CORRUPT, replace(CORRUPT, resumed_from="step-10.pt")], 3, "older-checkpoint"),
        ([CORRUPT, CORRUPT], 3, "stop"),
        ([KILL], 0, "stop"),
        ([KILL] * 3, 3, "restart"),
        ([KILL] * 4, 3, "stop"),
        ([KILL] * 3 + [with_progress(KILL)], 3, "restart"),
        ([with_progress(KILL)] * 50, 1, "restart"),
        ([KILL, with_progress(Failure("preempted")), KILL], 1, "restart"),
        ([replace(BUG, has_trained=False)], 3, "stop"),
        ([KILL, replace(BUG, has_trained=False)], 3, "restart"),
        ([BUG], 3, "restart"),
        ([with_progress(BUG), BUG], 3, "stop"),
        ([BUG, KILL, BUG], 9, "stop"),
        ([BUG, with_progress(BUG)], 3, "restart"),
        ([BUG, replace(BUG, location="train.py:9")], 3, "restart"),
        ([EXIT, EXIT], 3, "stop"),
        ([EXIT, replace(EXIT, exit_code=4)], 3, "restart"),
        ([NAN], 3, "restart"),
        ([NAN] * 2, 3, "older-checkpoint"),
        ([NAN] * 3, 3, "stop"),
        ([replace(NAN, resumed_from=None)] * 2, 3, "stop"),
        ([SUSPECTED_HANG] * 9, 0, "free"),
        ([SUSPECTED_HANG, replace(SUSPECTED_HANG, is_suspected=False)], 1, "restart"),
        ([Failure("from-a-newer-version")], 3, "restart"),
    ],
)
def test_restart_rule_and_budget_give_the_expected_action(
    catalogue, failures, max_restarts, expected
):
    assert get_outcome(check_restart_limits(failures, max_restarts, catalogue)) == expected


def test_only_hardware_causes_exclude_the_node(catalogue):
    causes = [c for c in catalogue.causes if c not in FATAL_CAUSES]
    excluding_causes = {
        c
        for c in causes
        if check_restart_limits([replace(KILL, cause=c)], 3, catalogue).excludes_node
    }
    assert excluding_causes == {"gpu-hardware", "infiniband"}


def test_backoff_grows_until_there_is_progress(catalogue):
    assert [check_restart_limits([KILL] * n, 9, catalogue).delay_s for n in range(1, 5)] == [
        0,
        0.5,
        1,
        2,
    ]
    assert check_restart_limits([KILL, KILL, with_progress(KILL)], 9, catalogue).delay_s == 0
    assert check_restart_limits([SUSPECTED_HANG] * 5000, 0, catalogue).delay_s == MAX_DELAY_S


FAILURES = st.builds(
    Failure,
    cause=st.sampled_from(sorted(load_catalogue().causes)),
    location=st.sampled_from([None, "a.py:1", "a.py:2"]),
    has_trained=st.booleans(),
    has_progressed=st.booleans(),
    is_suspected=st.booleans(),
    resumed_from=st.sampled_from([None, "a.pt", "b.pt"]),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(FAILURES, min_size=1, max_size=12), st.integers(0, 4))
def test_the_budget_holds_and_suspected_hangs_never_end_a_run(catalogue, failures, max_restarts):
    used_count = 0
    for count, failure in enumerate(failures, 1):
        decision = check_restart_limits(failures[:count], max_restarts, catalogue)
        assert decision.reason
        if failure.is_suspected and failure.cause in HANG_CAUSES:
            assert isinstance(decision, Restart) and not decision.is_counted
        if isinstance(decision, Finish):
            break
        used_count = (0 if failure.has_progressed else used_count) + decision.is_counted
        assert used_count <= max_restarts
