"""Commands on the login node, with fake Slurm responses that are slow to produce on a cluster."""

import json

import pytest


@pytest.fixture
def submit(workspace, fake_slurm):
    workspace.write("train.py", "")
    return lambda *args, **options: workspace.cli("submit", "--on=slurm", *args, **options)


def get_status(workspace):
    return json.loads(workspace.cli("status", "--json", check=True).stdout)


def test_status_of_a_job_that_recorded_no_events(workspace, fake_slurm, submit):
    submit("train.py", check=True)
    purged_error = "slurm_load_jobs error: Invalid job id specified"
    for slurm_state, state, expected_summary in [
        ({"job": {"JobState": "PENDING", "Reason": "PartitionTimeLimit"}}, "queued", "not start"),
        ({"job": {"JobState": "SOMETHING_NEW"}}, "queued", "something_new"),
        ({"error": "Socket timed out on send/recv"}, "queued", "could not be looked up"),
        ({"job": {"JobState": "NODE_FAIL"}}, "failed", "lost a node"),
        ({"error": purged_error, "past": "CANCELLED by 1000"}, "cancelled", "was cancelled"),
        ({"error": purged_error, "past": "PENDING"}, "failed", "no longer knows"),
    ]:
        fake_slurm.set_state(**slurm_state)
        status = get_status(workspace)
        assert status["state"] == state and expected_summary in status["scheduler"]["summary"], (
            slurm_state
        )


def test_status_caches_the_job_info(workspace, fake_slurm, submit):
    submit("train.py", check=True)
    fake_slurm.set_state(job={"JobState": "TIMEOUT"})
    initial_call_count = len(fake_slurm.calls)
    assert [get_status(workspace)["state"] for _ in range(3)] == ["failed"] * 3
    assert len(fake_slurm.calls) == initial_call_count + 1


def test_submit_warns_if_the_cluster_forbids_requeue(fake_slurm, submit):
    fake_slurm.set_state(job={"Requeue": 0})
    assert "does not let the job be requeued" in submit("train.py", check=True).stderr


def test_submit_passes_the_rendered_script_to_sbatch(workspace, fake_slurm, submit):
    fake_slurm.set_state(number="7;far")
    arguments = ("--partition=a", "train.py", "--hf-token", "hunter2")
    inherited = {"SBATCH_PARTITION": "b", "SBATCH_QOS": "q", "SLURM_JOB_ID": "1", "SLURM_CONF": "c"}
    run = submit(*arguments, env=inherited | {"SLURM_MEM_PER_CPU": "1"}, check=True).stdout.strip()
    rendered = workspace.cli("render", "--on=slurm", *arguments, check=True).stdout
    assert (workspace.path / ".launchpad" / run / "job.sbatch").read_text() == rendered
    env = json.loads((fake_slurm.directory / "sbatch-env.json").read_text())
    assert {name for name in env if name.startswith(("SLURM", "SBATCH"))} == {
        "SBATCH_QOS",
        "SLURM_CONF",
    }
    assert env["LAUNCHPAD_HIDDEN_0"] == "hunter2"
    assert fake_slurm.calls[-1] == "scontrol --clusters=far -a show job 7"


def test_resume_requires_secrets_again(workspace, fake_slurm, submit):
    setup = "--setup=export MY_TOKEN=$(cat t)"
    submit(setup, "--env=HF_TOKEN=one", "train.py", "--api-key=two", check=True)
    fake_slurm.set_state(job={"JobState": "FAILED"})
    assert " -- '--api-key=<hidden>'" in workspace.cli("resume").stderr
    assert "export HF_TOKEN" in workspace.cli("resume", "--", "--api-key=2").stderr
    workspace.cli("resume", "--", "--api-key=2", env={"HF_TOKEN": "1"}, check=True)
    env = json.loads((fake_slurm.directory / "sbatch-env.json").read_text())
    assert (env["HF_TOKEN"], env["LAUNCHPAD_HIDDEN_0"]) == ("1", "--api-key=2")
    assert "$(cat t)" in next(workspace.path.glob(".launchpad/*/job.sbatch")).read_text()


def test_failed_submit_leaves_no_run_directory(workspace, submit):
    assert "there is no script 'trian.py'" in submit("trian.py").stderr
    result = submit("train.py", env={"PATH": "/nowhere"})
    assert result.returncode == 2 and "cannot run sbatch" in result.stderr
    assert "there is no run yet" in workspace.cli("status").stderr


def test_resume_overrides_recorded_options(workspace, fake_slurm, submit):
    submit("train.py", "--time=1h", "--memory=1G", "--max-restarts=1", check=True)
    fake_slurm.set_state(job={"JobState": "OUT_OF_MEMORY"})
    assert "--memory cannot be '2'" in workspace.cli("resume", "--memory=2").stderr
    workspace.cli("resume", "--memory=2G", "--no-auto-resume", "--hang-timeout=5m", check=True)
    script = next(workspace.path.glob(".launchpad/*/job.sbatch")).read_text()
    for option in ("--mem=2G", "--time=01:00:00", "--max-restarts=1", "--hang-timeout=300"):
        assert option in script
    assert "--no-auto-resume" in script
