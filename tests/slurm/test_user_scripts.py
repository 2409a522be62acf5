"""`launchpad run` in a user's own batch script or salloc session."""

import pytest

pytestmark = pytest.mark.slurm

PRINT_RANK_SCRIPT = (
    "import os; print('rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'], os.uname()[1])"
)


def test_with_and_without_srun(slurm):
    slurm.workspace.write("show.py", PRINT_RANK_SCRIPT)
    job = slurm.sbatch(
        """\
        echo plain; launchpad run show.py
        echo own; srun -N2 -n2 launchpad run --nnodes=2 --rdzv_backend=c10d \\
            --rdzv_endpoint=node1:29400 --rdzv_id=$SLURM_JOB_ID show.py
        echo alone; launchpad run --standalone show.py
        echo too many; srun launchpad run show.py
        """,
        *("-N2", "--ntasks-per-node=2"),
    )
    assert job.wait_for_end() == "FAILED"
    assert job.output.count("rank 0 of 2 node1") == job.output.count("rank 1 of 2 node2") == 2
    assert job.output.count("rank 0 of 1 node1") == 1
    assert "srun started 4 tasks on 2 nodes" in job.output

    output = slurm.run_command("salloc", "-N2", "launchpad", "run", "show.py")
    assert "rank 0 of 2 node1" in output and "rank 1 of 2 node2" in output
    assert len(slurm.list_runs()) == 4


def test_requeued_script_skips_its_finished_run_and_resumes_the_other(slurm, reference_weights):
    slurm.workspace.write("prepare.py", "print('preparing')")
    job = slurm.sbatch(
        "#SBATCH --requeue\n"
        "launchpad run --nodes 1 prepare.py\n"
        "srun launchpad run --save-signal USR1 train.py --holds 6\n",
        "-N2",
    )
    job.wait_for_hold(6, attempt=0)
    slurm.preempt()
    report = job.finish()
    assert [(a["cause"], a["resumed_step"]) for a in report["attempts"]] == [
        ("preempted", None),
        (None, 6),
    ]
    assert job.output.count("] preparing") == 1 and len(slurm.list_runs()) == 2
    assert (slurm.path / "weights.pt").read_text() == reference_weights


def test_rendered_script_works_with_plain_sbatch(slurm):
    script = slurm.cli("render", "--on", "slurm", "train.py", "--holds", 6, check=True).stdout
    job = slurm.sbatch(script.partition("\n")[2])
    job.wait_for_hold(6, attempt=0)
    slurm.run_command("scontrol", "requeue", job.job_id)
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    assert job.finish()["attempts"][1]["resumed_step"] == 4
    assert len(slurm.list_runs()) == 1


def test_job_without_requeue_directive_runs_until_its_time_limit(slurm):
    job = slurm.sbatch("launchpad run --save-signal USR1 train.py --holds 6", "-t", "1")
    report = job.finish("TIMEOUT")
    assert job.get_field("Restarts") == "0"
    assert (report["state"], report["attempts"][0]["cause"]) == ("failed", "time-limit")
    assert "#SBATCH --requeue" in report["reason"]
    saved, ended = job.find_events("checkpoint")[1], report["attempts"][0]["ended"]
    assert saved["step"] == 6 and ended - saved["time"] > 5

    assert "needs another" in slurm.cli("resume").stderr
    slurm.run_command("salloc", "launchpad", "resume")
    assert job.get_report()["state"] == "succeeded"
