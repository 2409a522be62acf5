"""A short soak test. benchmarks/soak.py runs the long one."""

import pytest
from harness import require
from k8s.helpers import get_cluster_directory
from soak import oracle
from soak.oracle import LogEntry
from soak.runner import run_soak
from soak.schedule import generate_schedule


@pytest.mark.parametrize(
    ("environment", "seed", "fault_count"),
    [
        ("one-node", 816, 8),
        ("two-supervisors", 43, 2),
        pytest.param("slurm", 1146, 2, marks=pytest.mark.slurm),
        pytest.param("k8s", 638, 2, marks=pytest.mark.k8s),
    ],
)
def test_run_with_faults_matches_reference_run(workspace, environment, seed, fault_count):
    schedule = generate_schedule(environment, seed, fault_count)
    if environment == "k8s":
        require(get_cluster_directory(), "the cluster that k8s/test starts")
        assert "kill-node" not in str(schedule), "other tests use the cluster's nodes"
    run_soak(workspace, schedule, oracle.compute_reference_digests(schedule.steps))


SAVED_STEP_2 = [LogEntry("0:1", 0, "started", 0, "a"), LogEntry("0:1", 0, "saved", 2, "")]


@pytest.mark.parametrize(
    ("later_entries", "expected_error"),
    [
        ([("1:1", 0, "started", 0, "a")], "step 2 was lost"),
        ([("1:1", 0, "started", 2, "a")], "differs from the reference run"),
        ([("1:1", 0, "started", 2, "b"), ("1:1", 1, "started", 0, "a")], "the ranks resumed from"),
        ([("1:1", 0, "started", 2, "b"), ("0:1", 0, "saving", 4, "")], "came after attempt 1"),
    ],
)
def test_oracle_detects_violations(later_entries, expected_error):
    with pytest.raises(AssertionError, match=expected_error):
        oracle.check_log(
            SAVED_STEP_2 + [LogEntry(*entry) for entry in later_entries], {0: "a", 2: "b"}
        )
