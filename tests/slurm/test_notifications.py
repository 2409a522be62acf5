"""Notifications from a job that was submitted to Slurm."""

import re
import sys

import pytest
from daily import inbox

pytestmark = pytest.mark.slurm


def test_job_sends_notifications_before_and_after_resume(slurm):
    url = f"json://127.0.0.1:8765/{inbox.SECRET}"
    slurm.workspace.write(
        "job.py", "import os\nassert 'LAUNCHPAD_NOTIFY' not in os.environ\nopen('go')"
    )
    server = f"--setup={sys.executable} {inbox.__file__} 8765 titles &"
    job = slurm.submit(
        f"--notify={url}", server, "--sbatch=--export=NONE", "--no-standby", "job.py"
    )
    job.finish("FAILED")
    (slurm.path / "go").touch()
    resumed = slurm.cli("resume", env={"LAUNCHPAD_NOTIFY": url}, check=True)
    job.job_id = re.search(r"Slurm job (\d+)", resumed.stderr)[1]
    job.finish()
    titles = (slurm.path / "titles").read_text().splitlines()
    assert titles == ["job.py failed: user-error on rank 0", "job.py succeeded"]
    assert inbox.files_with_secret(slurm.path) == []
