"""The environments of a soak test. Each starts and resumes the job, and injects its own faults."""

import contextlib
import re
import shutil
import time
from pathlib import Path

import yaml
from harness import MARK, free_port, wait_for
from slurm.helpers import SlurmCluster
from soak.disk import Disk

from k8s import helpers as k8s_helpers
from launchpad.record.log_reader import read_logs
from launchpad.record.lookup import list_runs_in
from launchpad.record.run_directory import RunDirectory

JOB_SCRIPT = Path(__file__).parent / "scripts" / "job.py"
OPTIONS = ("--hang-timeout=15", "--shutdown-timeout=5", "--save-signal=USR1")


class SoakEnvironment:
    """`job_directory` has the job's files, and `runs_directory` is its --run-dir."""

    loses_run_with_supervisor = False
    cause_of_killed_supervisor = "node-lost"
    ranks_per_node = 1

    def __init__(self, workspace, schedule, exit_stack):
        self.workspace, self.save_method, self.exit_stack = (
            workspace,
            schedule.save_method,
            exit_stack,
        )
        self.options = (*OPTIONS, f"--python={schedule.python}")
        self.job_directory, self.disks = workspace.path / "job", {}
        runs = saves = workspace.path
        if any(fault.kind.startswith("fill") for fault in schedule.faults):
            first = exit_stack.enter_context(Disk.mounted(workspace.path / "disk-1"))
            second = exit_stack.enter_context(Disk.mounted(workspace.path / "disk-2"))
            second = first if schedule.uses_one_disk else second
            self.disks = {"fill-run-directory": first, "fill-checkpoints": second}
            runs, saves = first.path, second.path
        self.runs_directory = runs / "runs"
        self.job_directory.mkdir()
        (saves / "out").mkdir()
        (self.job_directory / "out").symlink_to(saves / "out")
        shutil.copy(JOB_SCRIPT, workspace.path)

    @property
    def arguments(self):
        return (
            *self.options,
            f"--run-dir={self.runs_directory}",
            JOB_SCRIPT.name,
            self.job_directory,
            self.save_method,
        )

    @property
    def run_directory(self):
        return wait_for(lambda: list_runs_in(self.runs_directory), "the run directory")[0]

    def repair_nodes(self):
        """Restore failed nodes, as an administrator would. Polled while the job is down."""

    def read_output(self):
        return "".join(run.output for run in self.workspace.runs)


class OneNodeEnvironment(SoakEnvironment):
    loses_run_with_supervisor = True
    ranks_per_node = 2

    def start(self):
        self.leader = self.workspace.launch("--nproc-per-node=2", *self.arguments)

    def has_ended(self):
        return self.leader.process.poll() is not None

    def resume(self):
        self.leader = self.workspace.start("resume", self.run_directory.path)


class TwoNodeEnvironment(OneNodeEnvironment):
    ranks_per_node = 1

    def start(self):
        self.port = free_port()
        self.workspace.env["LAUNCHPAD_SECRET"] = self.workspace.mark
        self.leader, self.follower = self._start_node(0), self._start_node(1)

    def _start_node(self, node_rank):
        placement = ("--nnodes=2", f"--node-rank={node_rank}", f"--master-port={self.port}")
        return self.workspace.launch(*placement, *self.arguments)

    def repair_nodes(self):
        if self.follower.process.poll() == -9:
            self.follower = self._start_node(1)

    def resume(self):
        super().resume()
        if self.follower.process.poll() is not None:
            self.follower = self._start_node(1)


class SlurmEnvironment(SoakEnvironment):
    def __init__(self, *args):
        super().__init__(*args)
        self.slurm = self.exit_stack.enter_context(SlurmCluster(self.workspace).start())
        self.dead_node, self.queried_at = None, 0

    def start(self):
        self.job = self.slurm.submit("--nodes=2", *self.arguments)

    def has_ended(self):
        if time.monotonic() < self.queried_at + 1:
            return False
        self.queried_at = time.monotonic()
        return not self.slurm.run_command("squeue", "-hj", self.job.job_id)

    def resume(self):
        resumed = self.slurm.cli("resume", self.run_directory.path, check=True)
        self.job.job_id = re.search(r"Slurm job (\d+)", resumed.stderr)[1]

    def repair_nodes(self):
        if self.dead_node:
            state = self.slurm.run_command(
                "sinfo", "-h", "-p", "main", "-n", self.dead_node, "-o", "%t"
            )
            if state.startswith("down"):
                node, self.dead_node = self.dead_node, None
                self.slurm.control_cluster("revive-node", node.removeprefix("node"))

    def preempt(self, chain):
        self.slurm.preempt()

    def requeue(self, chain):
        self.slurm.run_command("scontrol", "requeue", self.job.job_id)

    def kill_node(self, chain):
        self.dead_node = chain.supervisor.environ()["SLURMD_NODENAME"]
        self.slurm.control_cluster("kill-node", self.dead_node.removeprefix("node"))

    def read_output(self):
        return "".join(
            file.read_text(errors="replace") for file in self.runs_directory.glob("*/slurm.out")
        )


class KubernetesEnvironment(SoakEnvironment):
    """A failed node is partitioned but keeps access to the volume, which is the harder case."""

    cause_of_killed_supervisor = "killed"

    def __init__(self, workspace, schedule, exit_stack):
        super().__init__(workspace, schedule, exit_stack)
        kills_nodes = any(fault.kind == "kill-node" for fault in schedule.faults)
        self.toleration_options = ["--toleration=partition-test"] * kills_nodes
        self.namespace = self.exit_stack.enter_context(contextlib.closing(k8s_helpers.Namespace()))
        self.client = k8s_helpers.Client(self.workspace, self.namespace)
        shutil.copy(JOB_SCRIPT, self.workspace.path)
        self.job_directory, self.runs_directory = (
            self.namespace.data_directory,
            self.namespace.data_directory / "launchpad",
        )
        (self.job_directory / "out").mkdir()
        shutil.chown(self.job_directory / "out", 1000, 1000)
        self.dead_node, self.queried_at = None, 0
        self.exit_stack.callback(self._reconnect_node)

    def start(self):
        patch = {
            "affinity": k8s_helpers.ONE_POD_PER_NODE,
            "tolerations": [k8s_helpers.SHORT_TOLERATION],
        }
        self.workspace.write("patch.yaml", yaml.safe_dump(patch))
        self.job = self.client.submit(
            *OPTIONS, "--nodes=2", "--service-account=launchpad", "--grace-period=10",
            "--pod-patch=patch.yaml", f"--env={MARK}={self.workspace.mark}",
            *self.toleration_options, JOB_SCRIPT.name, "/data", self.save_method,
        )  # fmt: skip

    def has_ended(self):
        if time.monotonic() < self.queried_at + 2:
            return False
        self.queried_at = time.monotonic()
        return bool(self.job.get_ended_job())

    def resume(self):
        self.client.cli("resume", self.job.id, check=True)

    def repair_nodes(self):
        if self.dead_node and not self.dead_node[1].is_running():
            self._reconnect_node()

    def _get_pod_name(self, chain):
        return chain.supervisor.environ()["LAUNCHPAD_POD_NAME"]

    def evict(self, chain):
        self.namespace.evict({"metadata": {"name": self._get_pod_name(chain)}})

    def delete_pod(self, chain):
        self.namespace.kubectl("delete", "pod", self._get_pod_name(chain), "--wait=false")

    def kill_node(self, chain):
        self.dead_node = chain.supervisor.environ()["LAUNCHPAD_POD_NODE"], chain.supervisor
        k8s_helpers.set_link_state(self.dead_node[0], "down")

    def _reconnect_node(self):
        if self.dead_node:
            k8s_helpers.set_link_state(self.dead_node[0], "up")
            self.dead_node = None

    def read_output(self):
        run_directories = [
            RunDirectory(log.parent) for log in self.runs_directory.glob("*/events.jsonl")
        ]
        return "".join(
            block
            for run_directory in run_directories
            for block in read_logs(run_directory, None, None, lambda: False, None)
        )


ENVIRONMENTS = {
    "one-node": OneNodeEnvironment,
    "two-supervisors": TwoNodeEnvironment,
    "slurm": SlurmEnvironment,
    "k8s": KubernetesEnvironment,
}
