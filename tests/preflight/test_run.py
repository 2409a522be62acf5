"""The checks as a part of `launchpad run`."""

import json
import re


def test_failed_check_prevents_any_rank_from_starting(workspace):
    workspace.write("train.py", "open('started', 'w')")
    completed = workspace.cli("run", "train.py", "--ram-per-rank", "900T")
    assert completed.returncode == 3
    assert "to start anyway: --skip-checks host-ram" in completed.stderr
    assert not (workspace.path / "started").exists()


def test_peak_ram_of_a_previous_run_is_compared_with_the_limit(workspace, launch):
    workspace.write(
        "train.py",
        """
        import os, time
        ballast = b"x" * 600 * 1024**2
        while not os.path.exists("done"):
            time.sleep(0.05)
        """,
    )
    run = launch("train.py", "--no-standby")
    sample_pattern = r'"ram_bytes": 6\d{8}'
    run.wait(
        lambda: re.search(sample_pattern, workspace.cli("status", "--json").stdout), "a sample", 60
    )
    workspace.write("done", "")
    run.finish()
    low_limit_env = {"SLURM_MEM_PER_NODE": "512"}
    checks = json.loads(
        workspace.cli("doctor", "train.py", "--json", "--no-capabilities", env=low_limit_env).stdout
    )["checks"]
    [ram] = [check for check in checks if check["id"] == "host-ram"]
    assert ram["status"] == "warn"
    assert "a rank of this script has used 6" in ram["message"]
