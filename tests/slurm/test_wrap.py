"""Submitted commands that start their own ranks, with the node settings that launchpad provides."""

import shutil

import pytest
from harness import ROOT, blame

pytestmark = pytest.mark.slurm


def test_wrapped_command_recovers_from_a_kill_and_a_preemption(slurm, reference_weights):
    slurm.workspace.write("launch.sh", 'torchrun train.py "$@"')
    job = slurm.submit("--nodes", 2, "--", "bash", "launch.sh", "--holds", 6, 10)
    for name in ("train.py", "launch.sh"):
        (slurm.path / name).write_text("edited after the submit")
    job.wait_for_hold(6, attempt=0)
    job.inject_fault("kill")
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    job.wait_for_hold(10, attempt=1)
    slurm.preempt()
    job.wait_for_hold(10, attempt=2)
    job.release_holds(10)
    report = job.finish()
    assert blame(report) == [("killed", [1]), ("preempted", []), (None, [])]
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, 4, 8]
    assert (slurm.path / "weights.pt").read_text() == reference_weights


@pytest.mark.timeout(600)
def test_lightning_starts_its_own_ranks_on_two_nodes_and_all_resume(slurm):
    shutil.copy(ROOT / "tests" / "wrap" / "scripts" / "with_hydra.py", slurm.path)
    job = slurm.submit("--nodes", 2, "--", "python", "with_hydra.py", "+nodes=2", "+faults=[raise]")
    job.wait_until(lambda: "attempt 0 failed" in job.output, "the fault")
    job.wait_until(lambda: "finished at step 8" in job.output, "the end")
    report = job.finish()
    assert blame(report) == [("user-error", [1]), (None, [])]
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, 2]
