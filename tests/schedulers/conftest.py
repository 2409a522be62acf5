import json
import os
import sys

import pytest

# Imitates the commands of Slurm 22.05 with the state in `slurm.json`, and logs each call.
FAKE_PROGRAM = """\
#!{python} -S
import json, os, sys
root = os.path.dirname(os.path.dirname(os.path.abspath(sys.argv[0])))
command = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
with open(root + "/calls.txt", "a") as file:
    print(*command, file=file)
with open(root + "/slurm.json") as file:
    state = json.load(file)
if command[0] == "sacct":
    if "--completion" not in command or not state.get("past"):
        sys.exit("Slurm accounting storage is disabled")
    print(state["past"])
elif command[0] == "sbatch":
    with open(root + "/sbatch-env.json", "w") as file:
        json.dump(dict(os.environ), file)
    print("sbatch: a site's banner", state.get("number", "7"), sep="\\n")
elif state.get("error"):
    sys.exit(state["error"])
elif "requeue" in command and state.get("requeue_error"):
    sys.exit(state["requeue_error"])
elif "show" in command and "job" in command:
    job = dict(JobState="RUNNING", Reason="None", Requeue=1, Restarts=0, BatchFlag=1)
    job |= dict(TimeLimit="UNLIMITED", PreemptTime="None", NodeList="n1") | state.get("job", {{}})
    print("JobId=7 JobName=x JobState=FAILED")
    print("  ", *(f"{{key}}={{value}}" for key, value in job.items()))
    print("   Comment=x Reason=TimeLimit")
elif "batch_script" in command:
    print(state.get("script", "#!/bin/bash"))
"""


class FakeSlurm:
    """Fake Slurm commands, for responses that are slow or impossible to get from a real cluster."""

    def __init__(self, workspace):
        self._workspace = workspace
        for program in ("sacct", "sbatch", "scancel", "scontrol", "sinfo"):
            path = workspace.write(
                f".slurm/bin/{program}", FAKE_PROGRAM.format(python=sys.executable)
            )
            path.chmod(0o755)
        self.directory = workspace.path / ".slurm"
        workspace.env["PATH"] = f"{self.directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.set_state()

    def set_state(self, **state):
        self._workspace.write(".slurm/new", json.dumps(state)).rename(self.directory / "slurm.json")
        for cache_file in self._workspace.path.glob(".launchpad/*/.slurm-view.json"):
            cache_file.unlink()

    @property
    def calls(self):
        file = self.directory / "calls.txt"
        return file.read_text().splitlines() if file.exists() else []

    def enter_job(self):
        self._workspace.env |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}


@pytest.fixture
def fake_slurm(workspace):
    return FakeSlurm(workspace)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory, for in-process tests."""
    directory = tmp_path / "home" / "me" / "project"
    directory.mkdir(parents=True)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return directory
