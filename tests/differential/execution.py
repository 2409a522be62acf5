"""Runs a generated script under torchrun or launchpad, injects faults, and records the result."""

import contextlib
import json
import shutil
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import harness
from differential.faults import Fault
from differential.file_tree import snapshot_tree
from differential.habits import get_script_arguments, render_script

from launchpad.record.lookup import list_runs_in
from launchpad.record.report import build_report

_TRACEPOINTS_PATH = Path(__file__).parent / "scripts" / "tracepoints.py"
_STANDBY_TIMEOUT_S = 60
_CHILD_EXIT_TIMEOUT_S = 20
_SAVE_PRETRAINED = "import torch; torch.manual_seed(7); torch.save({}, 'pretrained.pth')".format(
    "torch.nn.Linear(4, 1).state_dict()"
)


@dataclass
class Point:
    """One call of trace()."""

    location: str
    step: int
    rank: int = 0
    attempt: int = 0
    details: dict = field(default_factory=dict)
    tree: dict | None = None  # recorded on rank 0, and at a fault
    fault: Fault | None = None  # the fault that was injected here


@dataclass
class Result:
    root: Path
    points: list[Point] = field(default_factory=list)
    exit_code: int | None = None  # None after a timeout
    stdout: bytes = b""
    stderr: bytes = b""
    tree: dict = field(default_factory=dict)
    leaked_processes: list[str] = field(default_factory=list)
    has_waited_for_standby: bool = False
    report: dict | None = None  # as from `launchpad report --json`

    @property
    def fault_points(self):
        return [point for point in self.points if point.fault]

    def get_points(self, location=None, attempt=None):
        """Return rank 0's points, in order."""
        return [
            point
            for point in self.points
            if point.rank == 0
            and location in (None, point.location)
            and attempt in (None, point.attempt)
        ]


def get_python(stack):
    getters = {"old": harness.old_python, "middle": harness.middle_python}
    return getters[stack]() if stack in getters else sys.executable


def poll_until(condition, timeout_s):
    """Return whether `condition` became true within `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_met


class Execution:
    """A directory with one script, in which launchers run.

    `directory`/tree is compared between executions. It holds `project`, the working directory,
    and `storage`. The launchers' output is in `directory`/stdout.txt and stderr.txt.
    """

    def __init__(self, directory, habits, pretrained_path=None):
        self.directory, self.habits = directory, habits
        self.result = Result(directory / "tree")
        self.project_directory = self.result.root / "project"
        self._faults, self._attempt_offset = [], 0
        self.project_directory.mkdir(parents=True)
        (self.result.root / "storage").mkdir()
        (self.project_directory / "train.py").write_text(render_script(habits))
        shutil.copy(_TRACEPOINTS_PATH, self.project_directory)
        if habits["output_directory"] == "symlink":
            (self.project_directory / "output").symlink_to("../storage")
        if habits["initial_weights"] == "random":
            return
        if not pretrained_path.exists():
            command = [get_python(habits["stack"]), "-c", _SAVE_PRETRAINED]
            subprocess.run(command, cwd=pretrained_path.parent, check=True)
        shutil.copy(pretrained_path, self.project_directory)

    def run_torchrun(self, faults=(), arguments=None):
        """Run the script once. A later call continues the same Result, as the next attempt."""
        command = [
            *(get_python(self.habits["stack"]), "-m", "torch.distributed.run"),
            f"--nproc_per_node={self.habits['rank_count']}",
            *("--master_addr=127.0.0.1", f"--master_port={harness.free_port()}"),
            *("--monitor_interval=0.1", "train.py"),
            *(get_script_arguments(self.habits) if arguments is None else arguments),
        ]
        self._run(command, faults, {"PYTHONPATH": str(harness.SCRIPTS / "calm_exit")})
        self._attempt_offset += 1
        return self.result

    def run_launchpad(self, faults, launchpad_command):
        command = [
            *(*launchpad_command, "run", f"--python={get_python(self.habits['stack'])}"),
            *(f"--nproc-per-node={self.habits['rank_count']}", "train.py"),
            *get_script_arguments(self.habits),
        ]
        self._run(command, faults, {})
        self.result.report = next(map(build_report, self._list_runs()), None)
        return self.result

    def _run(self, command, faults, extra_env):
        self._faults = list(faults)
        workspace = harness.Workspace(self.directory)
        with contextlib.ExitStack() as stack:
            # Not below self.directory, since a socket's path is limited to 107 bytes.
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            socket_path, exit_marker = temporary_directory / "trace", temporary_directory / "exited"
            stack.enter_context(self._serve_tracepoints(socket_path))
            readers = stack.enter_context(ThreadPoolExecutor())
            env = workspace.env | extra_env
            env |= {"TRACE_SOCKET": str(socket_path), "LAUNCHER_EXITED": str(exit_marker)}
            env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            env["TMPDIR"] = str(temporary_directory)
            process = subprocess.Popen(
                command,
                cwd=self.project_directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            stdout, stderr = (
                readers.submit(pipe.read) for pipe in (process.stdout, process.stderr)
            )
            try:
                self.result.exit_code = None
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.result.exit_code = process.wait(harness.DEADLINE_S)
                exit_marker.touch()
                if self.result.exit_code == 0:
                    poll_until(lambda: not workspace.processes(), _CHILD_EXIT_TIMEOUT_S)
                self.result.leaked_processes = list(map(str, workspace.processes()))
            finally:
                workspace.close()
            with process:
                self.result.stdout += stdout.result()
                self.result.stderr += stderr.result()
        self.result.tree = snapshot_tree(self.result.root)
        (self.directory / "stdout.txt").write_bytes(self.result.stdout)
        (self.directory / "stderr.txt").write_bytes(self.result.stderr)
        (self.directory / "trace.txt").write_text("".join(map(_format_point, self.result.points)))

    @contextlib.contextmanager
    def _serve_tracepoints(self, socket_path):
        def handle_connection(connection, _address, _server):
            # The rank can be killed at any time during the exchange.
            with contextlib.suppress(ConnectionError), connection.makefile("rb") as reader:
                if (line := reader.readline()).endswith(b"\n"):
                    point = Point(**json.loads(line))
                    self._handle_point(point)
                    connection.sendall(f"{point.fault.kind if point.fault else ''}\n".encode())

        with socketserver.UnixStreamServer(str(socket_path), handle_connection) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            try:
                yield
            finally:
                server.shutdown()

    def _handle_point(self, point):
        point.attempt += self._attempt_offset
        has_failed = any(p.attempt == point.attempt for p in self.result.fault_points)
        fault = next((f for f in self._faults if f.matches(point) and not has_failed), None)
        if fault:
            point.fault = fault
            if fault.persistence == "transient":
                self._faults.remove(fault)
            if fault.waits_for_standby and point.attempt == 0:
                is_ready = poll_until(self._is_standby_ready, _STANDBY_TIMEOUT_S)
                self.result.has_waited_for_standby = is_ready
        if point.rank == 0 or fault:
            point.tree = snapshot_tree(self.result.root)
        self.result.points.append(point)

    def _is_standby_ready(self):
        return any(
            (event.get("type"), event.get("state")) == ("standby", "ready")
            for run_directory in self._list_runs()
            for event in run_directory.read_all_events()
        )

    def _list_runs(self):
        return list_runs_in(self.project_directory / ".launchpad")


def _format_point(point):
    return (
        f"attempt {point.attempt} rank {point.rank} {point.location} step {point.step}"
        + "".join(f" {key}={value}" for key, value in point.details.items())
        + (f" FAULT: {point.fault.kind}" if point.fault else "")
        + "\n"
    )
