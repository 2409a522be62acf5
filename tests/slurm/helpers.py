"""Starts a test cluster with slurm/cluster, and drives its jobs from the login node."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

from harness import LAUNCHPAD, ROOT, require, wait_for

from launchpad.record.lookup import list_runs_in

CLUSTER = ROOT / "slurm" / "cluster"
STAGED_SCRIPT = Path(__file__).parent / "scripts" / "staged.py"


class SlurmCluster:
    """A three-node cluster, and a project directory on its login node."""

    def __init__(self, workspace):
        name = os.environ.get("TEST_CLUSTER_PREFIX", "t") + uuid.uuid4().hex[:8]
        self.state_directory = Path(f"/tmp/slurm-cluster-{name}")
        self.workspace, self.path = workspace, workspace.path
        search_path = [self.state_directory / "bin", Path(LAUNCHPAD[0]).parent, os.environ["PATH"]]
        workspace.env |= {
            "CLUSTER": name,
            "SLURM_CONF": "/run/cluster/slurm.conf",
            "PATH": os.pathsep.join(map(str, search_path)),
            "XDG_CONFIG_HOME": str(self.path / ".config"),
        }
        shutil.copy(STAGED_SCRIPT, self.path / "train.py")

    @contextlib.contextmanager
    def start(self):
        require(os.geteuid() == 0, "root, to make a cluster")
        # Use os.environ: the workspace's marker variable would count the daemons as job processes.
        env = os.environ | {"CLUSTER": self.workspace.env["CLUSTER"]}
        try:
            subprocess.run([CLUSTER, "up", "3"], env=env, check=True, stdout=subprocess.DEVNULL)
            yield self
        finally:
            subprocess.run([CLUSTER, "down"], env=env, check=True)
            shutil.rmtree(self.state_directory, ignore_errors=True)

    def control_cluster(self, *arguments):
        return self.run_command(CLUSTER, *arguments)

    def run_command(self, *arguments, **options):
        return self.workspace.cli(*arguments, launchpad=(), check=True, **options).stdout.strip()

    def cli(self, *args, **options):
        return self.workspace.cli(*args, **options)

    def submit(self, *args, **options):
        submitted = self.cli("submit", "--on", "slurm", *args, check=True, **options)
        job_id = re.search(r"Slurm job (\d+)", submitted.stderr)[1]
        return SubmittedJob(self, job_id, submitted.stdout.strip(), submitted.stderr)

    def sbatch(self, script, *options):
        file = self.workspace.write(f"own-{uuid.uuid4().hex[:4]}.sbatch", f"#!/bin/bash\n{script}")
        return SubmittedJob(
            self, self.run_command("sbatch", "--parsable", "--open-mode=append", *options, file)
        )

    def preempt(self):
        """Preempt all jobs with a short high-priority job that needs every node."""
        self.run_command(
            "sbatch", "-p", "urgent", "-N3", "--exclusive", "-o", os.devnull, "--wrap=true"
        )

    def list_runs(self):
        return list_runs_in(self.path / ".state" / "launchpad" / "runs")


class SubmittedJob:
    def __init__(self, slurm, job_id, run_id=None, submit_stderr=""):
        self.slurm, self.job_id = slurm, job_id
        self.submit_stderr, self._run_id = submit_stderr, run_id

    @property
    def run_directory(self):
        """The job's run directory. For a user's own batch script, that of its latest run."""

        def find_run_directory():
            for run_directory in self.slurm.list_runs():
                if run_directory.id == self._run_id or any(
                    not self._run_id and event.get("job") == self.job_id
                    for event in run_directory.read_all_events()
                ):
                    return run_directory
            return None

        return wait_for(
            find_run_directory, lambda: f"job {self.job_id} to start a run:\n{self.output}"
        )

    @property
    def output(self):
        files = [self.slurm.path / f"slurm-{self.job_id}.out"]
        files += [
            run.path / "slurm.out" for run in self.slurm.list_runs() if run.id == self._run_id
        ]
        return "".join(file.read_text(errors="replace") for file in files if file.exists())

    def get_field(self, name):
        output = self.slurm.run_command("scontrol", "show", "job", self.job_id)
        return re.search(rf"\b{name}=(\S*)", output)[1]

    def wait_until(self, condition, description):
        return wait_for(condition, lambda: f"{description}:\n{self.output[-6000:]}")

    def find_events(self, event_type):
        return [
            event for event in self.run_directory.read_all_events() if event["type"] == event_type
        ]

    def wait_for_hold(self, step, attempt):
        self.wait_until(
            lambda: f"holding at {step} in attempt {attempt}" in self.output, f"step {step}"
        )

    def release_holds(self, *steps):
        for step in steps:
            (self.slurm.path / f"go-{step}").touch()

    def inject_fault(self, kind):
        self.slurm.workspace.write("fault.new", kind).rename(self.slurm.path / "fault")

    def get_report(self):
        return json.loads(
            self.slurm.cli("report", "--json", self.run_directory.id, check=True).stdout
        )

    def wait_for_end(self):
        """Wait until the job is in Slurm's completion log, and return its final state."""
        log = self.slurm.state_directory / "log" / "jobcomp.txt"
        pattern = rf"(?m)^JobId={self.job_id} .* JobState=(?!PENDING|REQUEUED)(\w+)"

        def has_ended():
            states = log.exists() and re.findall(pattern, log.read_text(errors="replace"))
            return states and not self.slurm.run_command("squeue", "-hj", self.job_id)

        self.wait_until(has_ended, f"job {self.job_id} to end")
        return self.get_field("JobState")

    def finish(self, slurm_state="COMPLETED"):
        assert self.wait_for_end() == slurm_state, self.output[-6000:]
        assert "a bug in" not in self.output
        self.slurm.workspace.wait_until_no_processes()
        return self.get_report()
