"""Final states of a submitted job, and the commands on the login node."""

import json
import re

import pytest

pytestmark = pytest.mark.slurm


def resume_job(slurm, job):
    resumed = slurm.cli("resume", job.run_directory.id, check=True)
    job.job_id = re.search(r"Slurm job (\d+)", resumed.stderr)[1]


def test_scancel_stays_cancelled_until_resumed(slurm, reference_weights):
    job = slurm.submit("train.py", "--nodes", 2, "--holds", 6)
    job.wait_for_hold(6, attempt=0)
    assert slurm.cli("stacks", check=True).stdout.count("train.py") >= 1
    status = slurm.cli("status", f"slurm:{job.job_id}", check=True).stdout
    assert f"slurm: job {job.job_id} is running on node[1-2]" in status
    assert slurm.cli("resume").returncode == 2

    slurm.run_command("scancel", job.job_id)
    assert job.finish("CANCELLED")["state"] == "cancelled"
    assert job.get_field("Restarts") == "0"
    assert slurm.run_command("squeue", "-h") == ""

    job.release_holds(6)
    resume_job(slurm, job)
    log_output = slurm.cli("logs", "-f", check=True).stdout
    assert "attempt 1 starts" in log_output and "launchpad: succeeded" in log_output
    assert job.finish()["attempts"][1]["resumed_step"] == 4
    assert (slurm.path / "weights.pt").read_text() == reference_weights


def test_cancel_and_a_cluster_that_forbids_requeue(slurm):
    job = slurm.submit("train.py", "--holds", 6, 10)
    job.wait_for_hold(6, attempt=0)
    assert slurm.cli("cancel", check=True).stdout.endswith(": cancelled\n")
    job.wait_for_end()
    slurm.workspace.wait_until_no_processes()

    job.release_holds(6)
    resume_job(slurm, job)
    job.wait_for_hold(10, attempt=1)
    # As a job_submit plugin may do.
    slurm.run_command("scontrol", "update", "job", job.job_id, "Requeue=0")
    slurm.preempt()
    report = job.finish("FAILED")
    assert (report["state"], report["attempts"][1]["cause"]) == ("failed", "preempted")
    assert "does not let this job be requeued; continue with `launchpad resume" in report["reason"]

    job.release_holds(10)
    resume_job(slurm, job)
    assert job.finish()["attempts"][2]["resumed_step"] == 8


def test_job_without_progress_is_not_requeued_indefinitely(slurm):
    slurm.workspace.write(
        "stuck.py", "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    )
    job = slurm.submit("--max-restarts=1", "stuck.py")
    report = job.finish("FAILED")
    assert [attempt["cause"] for attempt in report["attempts"]] == ["gpu-hardware"] * 2
    assert report["state"] == "failed" and "no new checkpoint" in report["reason"]
    assert job.get_field("Restarts") == "1"


def test_user_error_is_not_requeued_and_resume_uses_the_fixed_code(slurm):
    slurm.workspace.write("job.py", "import helper")
    slurm.workspace.write("helper.py", "raise KeyError('a bug')")
    job = slurm.submit("job.py", "--nodes", 2)
    assert job.finish("FAILED")["attempts"][0]["cause"] == "user-error"
    assert job.get_field("Restarts") == "0"

    slurm.workspace.write("helper.py", "print('fixed')")
    resume_job(slurm, job)
    assert job.finish()["state"] == "succeeded"
    assert "[rank 1] fixed" in job.output


def test_jobs_that_never_start(slurm):
    result = slurm.cli("submit", "--on", "slurm", "train.py", "--partition", "nowhere")
    assert result.returncode == 2 and "invalid partition" in result.stderr.lower()
    assert slurm.list_runs() == [] and list(slurm.path.glob(".launchpad/2*")) == []

    broken = slurm.submit("--setup=source /no/such/activate", "train.py")
    report = broken.finish("FAILED")
    assert report["state"] == "failed" and "/no/such/activate" in report["reason"]
    assert "/no/such/activate" in slurm.cli("logs", check=True).stdout

    options = "--job-name=held --cpus=3 --memory=1.5G --gpus=2 --time=1-2:03 --sbatch=--hold"
    held = slurm.submit(*options.split(), "train.py", env={"SBATCH_JOB_NAME": "other"})
    fields = ("JobName", "CPUs/Task", "MinMemoryNode", "TresPerNode", "TimeLimit")
    assert list(map(held.get_field, fields)) == ["held", "3", "1.50G", "gres:gpu:2", "1-02:03:00"]
    status = json.loads(slurm.cli("status", "--json", check=True).stdout)
    assert (status["state"], status["scheduler"]["reason"]) == ("queued", "JobHeldUser")
    assert "is queued" in slurm.cli("stacks").stderr
    assert slurm.cli("cancel", check=True).stdout.endswith(": cancelled\n")
    assert held.get_field("JobState") == "CANCELLED"

    other = slurm.submit("--sbatch=--hold", "train.py")
    slurm.run_command("scancel", other.job_id)
    assert other.get_report()["state"] == "cancelled"


@pytest.mark.parametrize("directory_name", ["a b'c\"d $HOME #1 %j\n100%", "back\\slash %j é"])
def test_special_characters_reach_the_script_unchanged(slurm, directory_name):
    directory = slurm.path / directory_name
    script = slurm.workspace.write(
        f"{directory_name}/my $cript.py",
        """
        import json, os, sys
        with open("seen.json", "w") as file:
            json.dump([sys.argv[1:], os.getcwd(), os.environ["NOTE"], os.environ["HF_TOKEN"]], file)
        """,
    )
    name = "a b'c\"d $HOME #1 %j \\ é"
    args = ["", "two words", "$(touch x)", "'\"", "%j", "#no", "a\r\nb", "--api-key", "s3cr3t-a"]
    options = [f"--job-name={name}", "--env=NOTE=$x\n'", "--env=HF_TOKEN=s3cr3t-b"]
    job = slurm.submit(*options, "--sbatch=--export=NONE", script.name, *args, cwd=directory)
    assert job.wait_for_end() == "COMPLETED", job.output
    assert json.loads((directory / "seen.json").read_text()) == [
        args,
        str(directory),
        "$x\n'",
        "s3cr3t-b",
    ]
    assert slurm.run_command("squeue", "-h", "-t", "all", "-o", "%j", "-j", job.job_id) == name
    assert "succeeded" in job.output
    for file in job.run_directory.path.rglob("*"):
        assert not file.is_file() or b"s3cr3t" not in file.read_bytes(), file
