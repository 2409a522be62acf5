"""A launcher without torch submits a job whose setup lines activate another Python."""

from pathlib import Path

import pytest
from harness import ROOT, blame, middle_python
from installation import install_launcher

pytestmark = pytest.mark.slurm


def test_job_recovers_from_a_kill_in_its_own_environment(
    slurm, reference_weights, tmp_path_factory
):
    launcher = install_launcher(tmp_path_factory.mktemp("launcher") / "environment", ROOT)
    del slurm.workspace.env["VIRTUAL_ENV"]
    setup = f"--setup=export PATH={Path(middle_python()).parent}:$PATH"
    job = slurm.submit("--nodes=2", setup, "train.py", "--holds", 6, launchpad=[launcher])
    job.wait_for_hold(6, attempt=0)
    job.inject_fault("kill")
    job.wait_for_hold(6, attempt=1)
    job.release_holds(6)
    assert blame(job.finish()) == [("killed", [1]), (None, [])]
    assert str(launcher) in (job.run_directory.path / "job.sbatch").read_text()
    assert Path(job.find_events("run-started")[0]["python"]).parent == Path(middle_python()).parent
    assert (slurm.path / "weights.pt").read_text() == reference_weights
