"""A two-node job recovers from each fault, and ends with the weights of a fault-free run."""

import pytest
from harness import blame

pytestmark = pytest.mark.slurm

JOB = ("train.py", "--nodes", 2, "--save-signal", "USR1")


def get_causes(report):
    return [attempt["cause"] for attempt in report["attempts"]]


def read_weights(slurm):
    return (slurm.path / "weights.pt").read_text()


def test_job_is_requeued_when_the_batch_host_dies(slurm, reference_weights):
    job = slurm.submit(*JOB, "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    assert job.get_field("BatchHost") == "node1"
    slurm.control_cluster("kill-node", 1)
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    report = job.finish()
    assert get_causes(report) == ["node-lost", None]
    assert report["attempts"][1]["resumed_step"] == 4
    assert job.get_field("NodeList") == "node[2-3]"
    assert read_weights(slurm) == reference_weights


def test_rank_killed_then_hang_then_preemption(slurm, reference_weights):
    job = slurm.submit(*JOB, "--hang-timeout", "15s", "--holds", 6, 10, 14)
    (slurm.path / "train.py").write_text("raise SystemExit('edited after the submit')")
    job.wait_for_hold(6, attempt=0)
    job.inject_fault("kill")
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    job.wait_for_hold(10, attempt=1)
    job.inject_fault("hang")
    job.wait_for_hold(10, attempt=2)
    assert job.get_field("Restarts") == "0"
    job.release_holds(10)
    job.wait_for_hold(14, attempt=2)
    slurm.preempt()
    report = job.finish()
    assert blame(report) == [("killed", [1]), ("rank-stalled", [1]), ("preempted", []), (None, [])]
    # Step 14 was saved on request, by ranks and dataloader workers that Slurm had signalled.
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, 4, 8, 14]
    assert "DataLoader worker" not in job.output
    assert job.get_field("Restarts") == "1"
    assert read_weights(slurm) == reference_weights


def test_job_is_requeued_when_a_non_leader_node_dies(slurm, reference_weights):
    job = slurm.submit(*JOB, "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    slurm.control_cluster("kill-node", 2)
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    assert get_causes(job.finish()) == ["node-lost", None]
    assert job.get_field("NodeList") == "node[1,3]"
    assert read_weights(slurm) == reference_weights


def test_job_saves_and_requeues_before_its_time_limit(slurm, reference_weights):
    job = slurm.submit(*JOB, "--time", "1m", "--signal-lead-time", "15s", "--holds", 6)
    report = job.finish()
    assert get_causes(report) == ["time-limit", None]
    assert report["attempts"][1]["resumed_step"] == 6
    assert read_weights(slurm) == reference_weights


def test_faulty_node_is_excluded_until_its_entry_expires(slurm, reference_weights):
    job = slurm.submit(*JOB, "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    job.inject_fault("CUDA error: uncorrectable ECC error encountered")
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    assert blame(job.finish()) == [("gpu-hardware", [1]), (None, [])]
    assert (job.get_field("ExcNodeList"), job.get_field("NodeList")) == ("node2", "node[1,3]")
    assert read_weights(slurm) == reference_weights

    held_arguments = ("--sbatch=--hold", "train.py")
    assert slurm.submit("--nodes", 2, *held_arguments).get_field("ExcNodeList") == "node2"
    assert slurm.submit("--nodes", 3, *held_arguments).get_field("ExcNodeList") == "(null)"
    (slurm.path / ".state/launchpad/bad-nodes/node2").write_text("1000\n")  # long expired
    assert slurm.submit("--nodes", 2, *held_arguments).get_field("ExcNodeList") == "(null)"


def test_job_is_requeued_when_the_leader_is_killed(slurm):
    job = slurm.submit("train.py", "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    job.inject_fault("supervisor")
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    assert get_causes(job.finish()) == ["node-lost", None]


def test_preemption_in_a_container_that_has_no_slurm_commands(slurm):
    """The fake Apptainer checks its arguments, and removes the Slurm commands from PATH."""
    program = slurm.workspace.write(
        "tools/apptainer",
        """\
        #!/bin/bash
        [[ $1 == exec && $2 == --bind && $4 == --pwd && $6 == image.sif ]] || exit 9
        PATH=$VIRTUAL_ENV/bin exec "${@:7}"
        """,
    )
    program.chmod(0o755)
    setup = f"--setup=PATH={program.parent}:$PATH"
    job = slurm.submit(setup, "--apptainer=image.sif", *JOB[1:], "train.py", "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    slurm.preempt()
    report = job.finish()
    assert get_causes(report) == ["preempted", None]
    assert "Slurm is preempting job" in job.output
    assert report["attempts"][1]["resumed_step"] == 6
