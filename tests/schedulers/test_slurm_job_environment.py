"""Placement of a supervisor in a Slurm allocation, and the requeue decision."""

import signal

import pytest

from launchpad.errors import LaunchpadError
from launchpad.job_environment import RunResult
from launchpad.record.writer import RunWriter
from launchpad.schedulers.slurm import allocation, bad_nodes, job_instance
from launchpad.schedulers.slurm import job_environment as module
from launchpad.schedulers.slurm.client import SlurmNode
from launchpad.spec.load import load_job

BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "g08"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "g[08-09]",
    "SLURM_NODEID": "1",
}
LOGIN = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
SINGLE_NODE_STEP = STEP | {
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_NUM_TASKS": "1",
    "SLURM_NODEID": "0",
}


def load_spec(options):
    return load_job([*options.split(), "train.py"], {})


@pytest.mark.parametrize(
    ("env", "options", "node_count"),
    [
        (BATCH, "", 2),
        (BATCH, "--standalone", 0),
        (BATCH, "--nodes 1", 0),
        (BATCH, "--nnodes 2 --node_rank 0", 0),
        (BATCH | {"SLURM_STEP_ID": "4294967290"}, "", 2),
        (LOGIN, "", 1),
        (STEP, "--nodes 2", 0),
    ],
)
def test_srun_node_count(project, env, options, node_count):
    assert (
        allocation.get_srun_node_count(load_spec(options), allocation.read_allocation(env))
        == node_count
    )


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        (STEP, "", (2, 1, "g08")),
        (STEP, "--nnodes 2 --node_rank 0 --master_addr g08-ib", (2, 1, "g08-ib")),
        (STEP, "--standalone", (1, 0, "127.0.0.1")),
        (SINGLE_NODE_STEP, "", (1, 0, "127.0.0.1")),
        (SINGLE_NODE_STEP, "--nnodes 2 --node_rank 1 --master_addr a", (2, 1, "a")),
    ],
)
def test_placement_in_an_srun_step(project, env, options, expected):
    spec = allocation.apply_step_placement(load_spec(options), allocation.read_allocation(env))
    assert (spec.nodes, spec.node_rank, spec.master_addr) == expected


def test_requesting_more_nodes_than_allocated_is_rejected(project):
    with pytest.raises(LaunchpadError, match="job 7 has 2"):
        allocation.get_srun_node_count(load_spec("--nodes 3"), allocation.read_allocation(BATCH))
    with pytest.raises(LaunchpadError, match="srun started launchpad on 2"):
        allocation.apply_step_placement(load_spec("--nodes 3"), allocation.read_allocation(STEP))


@pytest.mark.parametrize(
    ("node_list", "first"),
    [("a", "a"), ("a,b", "a"), ("g[08-11,14],c3", "g08"), ("r[1,3]n[2-4]", "r1n2")],
)
def test_first_host(node_list, first):
    assert allocation.get_first_host(node_list) == first


def test_array_task_uses_its_own_job_id():
    env = BATCH | {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    assert allocation.read_allocation(env).job_id == "7_3"


def test_requeued_script_claims_each_of_its_runs(project):
    def claim(restart_count, start_time, *commands):
        return [
            job_instance.claim_run_directory(
                None, job_instance.JobInstance("7", restart_count, start_time), c
            )
            for c in commands
        ]

    first = claim(0, 100, "a", "a", "b")
    assert len(set(first)) == 3
    assert set(claim(1, 200, "b", "a", "a")) == set(first)
    (changed,) = claim(2, 300, "c")
    assert changed not in first
    assert (
        job_instance.count_instances_with_new_runs(
            None, job_instance.JobInstance("7", 2, 300), changed
        )
        == 2
    )
    assert (
        job_instance.count_instances_with_new_runs(
            None, job_instance.JobInstance("7", 2, 300), first[0]
        )
        == 0
    )
    # Another job gets the same ID after the cluster was reinstalled.
    reused = claim(0, 900, "a")
    assert claim(1, 950, "a") == reused and reused[0] not in first


def test_bad_nodes_are_excluded_only_if_enough_nodes_remain():
    cluster_nodes = [SlurmNode(f"n{n}", f"box{n}.lab", "", "main", True) for n in range(4)]
    cluster_nodes.append(SlurmNode("big", "big", "", "other", False))
    assert bad_nodes.get_slurm_node_names(["box2", "n3"], cluster_nodes) == ["n2", "n3"]
    assert bad_nodes.select_excludable_nodes(
        ["big", "far", "n1", "n2"], cluster_nodes, "", [], 2
    ) == ["n1", "n2"]
    assert bad_nodes.select_excludable_nodes(["n1", "n2"], cluster_nodes, "main", ["n0"], 2) == [
        "n1"
    ]
    assert bad_nodes.select_excludable_nodes(["big"], cluster_nodes, "other", [], 1) == []


@pytest.fixture
def create_environment(fake_slurm, workspace, project, monkeypatch):
    monkeypatch.setattr(module, "_QUERY_RETRY_DELAYS_S", (0,))

    def create(*events, **state):
        fake_slurm.set_state(**state)
        fake_slurm.enter_job()
        environment = module.SlurmJobEnvironment(workspace.env)
        environment.get_run_directory_path(environment.resolve_placement(load_spec("")))
        writer = RunWriter(environment.run_directory)
        for event in events:
            writer.record(event)
        writer.close()
        return environment

    return create


COMPLETING = {"JobState": "COMPLETING"}
PREEMPTING = {"PreemptTime": 5, "EndTime": 2**32, "TimeLimit": "1:00"}
REQUEUE_SCRIPT = "#!/bin/bash\n#SBATCH --requeue"


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"job": PREEMPTING}, "preempted"),
        ({"job": COMPLETING | {"Restarts": 1}}, "preempted"),
        ({"job": COMPLETING | {"Reason": "TimeLimit"}}, "time-limit"),
        ({"job": COMPLETING | {"Reason": "NodeDown"}}, "node-lost"),
        ({"job": COMPLETING}, None),
        ({"job": COMPLETING | PREEMPTING}, None),
        ({}, None),
        (
            {"job": PREEMPTING | {"PreemptTime": "None"}, "script": "#SBATCH --signal=TERM@90"},
            "time-limit",
        ),
        ({"error": "Socket timed out"}, "preempted"),
    ],
)
def test_cause_of_sigterm(create_environment, state, cause):
    notice = create_environment(**state).classify_signal(signal.SIGTERM)
    assert (notice and notice.cause) == cause


@pytest.mark.parametrize(
    ("cause", "events", "state", "expected_state", "expected_reason"),
    [
        ("preempted", ["checkpoint"], {"job": PREEMPTING}, "queued", "requeued"),
        ("preempted", [], {"job": PREEMPTING}, "failed", "does not ask"),
        ("preempted", [], {"job": PREEMPTING, "script": REQUEUE_SCRIPT}, "queued", "requeued"),
        ("time-limit", ["checkpoint"], {}, "failed", "does not ask"),
        ("time-limit", ["checkpoint"], {"script": REQUEUE_SCRIPT}, "queued", "requeued"),
        ("time-limit", [], {"script": REQUEUE_SCRIPT}, "failed", "no checkpoint"),
        ("node-lost", ["checkpoint"], {"job": {"BatchFlag": 0}}, "failed", "only a batch job"),
        (
            "node-lost",
            ["run-resumed"] * 3,
            {"script": REQUEUE_SCRIPT},
            "failed",
            "3 times in a row",
        ),
        ("node-lost", ["checkpoint"], {"requeue_error": "disabled"}, "failed", "disabled"),
        ("node-lost", ["checkpoint"], {"job": COMPLETING}, "cancelled", "was cancelled"),
        ("node-lost", ["checkpoint"], {"error": "timed out"}, "queued", "query to Slurm failed"),
    ],
)
def test_requeue_decision_at_exit(
    create_environment, fake_slurm, cause, events, state, expected_state, expected_reason
):
    result = create_environment(*events, **state).finalize_node(
        0, RunResult("queued", "it must go", 143, cause)
    )
    assert result.state == expected_state and expected_reason in result.reason
    assert ("scontrol requeue 7" in fake_slurm.calls) == (
        expected_reason in ("requeued", "disabled")
    )


def test_next_job_instance_reads_the_termination_notice(create_environment):
    killed = create_environment(job=PREEMPTING)
    killed.classify_signal(signal.SIGTERM)
    assert killed.explain_previous_termination(0, [killed.get_job_identity()]).cause == "preempted"
    assert killed.explain_previous_termination(0, [killed.get_job_identity() | {"turn": 1}]) is None
