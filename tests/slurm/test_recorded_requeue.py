"""A job that commit 7858e97 submitted continues after an upgrade. See tests/records/README.md."""

import pytest
from recorded_runs import assert_resumed_to_success, extract_run
from slurm.helpers import SubmittedJob

pytestmark = pytest.mark.slurm


def assert_outputs_are_in_project(run):
    checkpoint_names = {path.name for path in (run.project_directory / "out").iterdir()}
    assert checkpoint_names == {"step-4.pt", "step-8.pt", "step-12.pt"}
    assert not (run.project_directory / "out").is_symlink()


def test_requeued_job_runs_its_old_batch_script_and_code_snapshot(slurm):
    run = extract_run("requeued", slurm.workspace)
    (run.project_directory / "train.py").write_text("raise SystemExit('edited after submission')")
    # The recorded job has ID 1, like the first job of this cluster, and was requeued twice.
    job = slurm.sbatch(
        "if ((${SLURM_RESTART_COUNT:-0} < 2)); then\n"
        '  scontrol requeue "$SLURM_JOB_ID"; sleep 60\n'
        "fi\n"
        f"exec bash {run.run_directory}/job.sbatch {run.run_directory}\n",
        "--requeue",
    )
    assert job.job_id == "1"
    assert job.wait_for_end() == "COMPLETED", job.output
    report = assert_resumed_to_success(slurm.workspace, run, "out/step-8.pt")
    assert [attempt["cause"] for attempt in report["attempts"]] == ["preempted", "preempted", None]
    assert_outputs_are_in_project(run)


def test_job_that_slurm_no_longer_lists_is_resubmitted_by_resume(slurm):
    run = extract_run("requeued", slurm.workspace)
    slurm.cli("resume", run.run_directory, check=True)
    job = SubmittedJob(slurm, (run.run_directory / "slurm-job").read_text())
    assert job.wait_for_end() == "COMPLETED", (run.run_directory / "slurm.out").read_text()
    assert_resumed_to_success(slurm.workspace, run, "out/step-8.pt")
    assert_outputs_are_in_project(run)
