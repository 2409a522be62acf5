"""Starts real launchpad runs for tests, and waits for their conditions with timeouts."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from launchpad.host.memory import list_cgroup_directories
from launchpad.record.lookup import list_runs_in
from launchpad.record.report import build_report

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
TOY = SCRIPTS / "toy.py"
EXAMPLE = ROOT / "examples" / "train_lm.py"
LAUNCHPAD = (str(Path(sys.executable).with_name("launchpad")),)
DEADLINE_S = float(os.environ.get("LAUNCHPAD_TEST_DEADLINE", 180))
MARK = "TEST_PROCESS_MARK"


def wait_for(condition, what, timeout_s=DEADLINE_S):
    """Return the first truthy value of `condition`. `what` describes it, and may be a callable."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value


def free_port():
    """Return a free port below the ephemeral range, so that the kernel assigns it to no one."""
    while True:
        port = 11_000 + secrets.randbelow(8_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def plain_torchrun(*args, cwd, env=os.environ, python=sys.executable, timeout_s=DEADLINE_S):
    """Return the stdout of two ranks under plain torchrun, as a baseline."""
    cwd.mkdir(exist_ok=True)
    rendezvous_options = ("--master_addr=127.0.0.1", f"--master_port={free_port()}")
    result = subprocess.run(
        [python, "-m", "torch.distributed.run", "--nproc_per_node=2", *rendezvous_options, *args],
        cwd=cwd,
        env={**env, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(SCRIPTS / "calm_exit")},
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def require(available, what):
    """Skip the test if a prerequisite is missing, or fail it under LAUNCHPAD_TEST_EVERYTHING."""
    if not available:
        (pytest.fail if os.environ.get("LAUNCHPAD_TEST_EVERYTHING") else pytest.skip)(
            f"needs {what}"
        )


class Workspace:
    """A working directory with its own XDG state. An environment variable marks its processes."""

    def __init__(self, path):
        self.path = path
        self.mark = uuid.uuid4().hex
        self.runs = []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PET_", "PYTEST_"))}
        self.env = inherited | {
            MARK: self.mark,
            "VIRTUAL_ENV": sys.prefix,
            "XDG_STATE_HOME": str(path / ".state"),
            "XDG_CACHE_HOME": str(path / ".cache"),
        }

    def write(self, name, source):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def cli(self, *args, env=None, check=False, launchpad=LAUNCHPAD, **options):
        """Run a launchpad command to completion."""
        result = subprocess.run(
            [*launchpad, *map(str, args)],
            **{"cwd": self.path, "timeout": DEADLINE_S, **options},
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def start(self, *args, **options):
        """Start `launchpad ARGS` in the background."""
        self.runs.append(Run(self, args, **options))
        return self.runs[-1]

    def launch(self, *args, **options):
        """Start `launchpad run ARGS` in the background."""
        return self.start("run", *args, **options)

    def processes(self):
        marked_processes = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    marked_processes.append(process)
        return marked_processes

    def wait_until_no_processes(self, timeout_s=20):
        wait_for(lambda: not self.processes(), lambda: f"{self.processes()} to end", timeout_s)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for run in self.runs:
            run.process.wait()
            print(f"--- {run.process.args}\n{run.output[-8000:]}")


class Run:
    """A launchpad process in the background, with access to its output and run directory."""

    def __init__(self, workspace, args, env=None, launchpad=LAUNCHPAD, **options):
        """`launchpad` may be a longer command, such as ("nohup", *LAUNCHPAD)."""
        self.workspace = workspace
        self.console = workspace.path / f".console-{len(workspace.runs)}.txt"
        self._run_index = Path(workspace.env["XDG_STATE_HOME"], "launchpad", "runs")
        self._run_directory = None
        with self.console.open("wb") as console:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            self.process = subprocess.Popen(
                [*map(str, launchpad), *map(str, args)],
                env=workspace.env | (env or {}),
                **{"cwd": workspace.path, "start_new_session": True, **defaults, **options},
            )

    @property
    def output(self):
        return self.console.read_text(errors="replace")

    def wait(self, condition, what, timeout_s=DEADLINE_S):
        """Wait for `condition`, but fail immediately if launchpad exits first."""

        def check():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, f"launchpad ended before {what}:\n{self.output[-4000:]}"
            return value

        return wait_for(check, lambda: f"{what}:\n{self.output[-4000:]}", timeout_s)

    def wait_for_output(self, pattern, timeout_s=DEADLINE_S):
        return self.wait(lambda: re.search(pattern, self.output), f"/{pattern}/", timeout_s)

    @property
    def folder(self):
        def find_run_directory():
            own_pids = {self.process.pid}
            for run_directory in list_runs_in(self._run_index):
                if run_directory.id in self.output or own_pids & {
                    e.get("pid") for e in run_directory.read_all_events()
                }:
                    return run_directory
            return None

        self._run_directory = self._run_directory or self.wait(
            find_run_directory, "the run directory"
        )
        return self._run_directory

    def events(self, type=None, **fields):
        expected = fields | ({"type": type} if type else {})
        return [
            event for event in self.folder.read_all_events() if expected.items() <= event.items()
        ]

    def wait_for_event(self, type, **fields):
        return self.wait(lambda: self.events(type, **fields), f"a {type} event with {fields}")[-1]

    def wait_for_standby(self, attempt=0):
        """Wait until the standby for the attempt after `attempt` has finished its imports."""
        return self.wait_for_event("standby", state="ready", attempt=attempt)

    def pid_of(self, rank, attempt=0):
        return self.wait_for_event("ranks-started", attempt=attempt)["pids"][rank]

    def kill_rank(self, rank, attempt=0, number=signal.SIGKILL):
        os.kill(self.pid_of(rank, attempt), number)

    def report(self):
        return json.loads(json.dumps(build_report(self.folder)))

    def finish(self, exit_code=0, timeout_s=DEADLINE_S):
        """Wait for the exit, check the exit code and that no process remains; return the report."""
        wait_for(lambda: self.process.poll() is not None, lambda: self.output[-4000:], timeout_s)
        assert self.process.returncode == exit_code, self.output[-4000:]
        assert "a bug in" not in self.output, self.output[-4000:]
        if all(run.process.poll() is not None for run in self.workspace.runs):
            if exit_code == 0:  # a child, such as a fork server, may briefly outlive launchpad
                self.workspace.wait_until_no_processes()
            else:
                assert self.workspace.processes() == []
        return self.report()


def blame(report):
    """Return the cause and the blamed ranks of each attempt."""
    return [(attempt["cause"], attempt["ranks"]) for attempt in report["attempts"]]


def old_python():
    require("LAUNCHPAD_OLD_PYTHON" in os.environ, "LAUNCHPAD_OLD_PYTHON, a Python 3.7 with torch")
    return os.environ["LAUNCHPAD_OLD_PYTHON"]


def middle_python():
    """An interpreter with torch 2.13, which has the legacy flight recorder."""
    require(
        "LAUNCHPAD_MIDDLE_PYTHON" in os.environ, "LAUNCHPAD_MIDDLE_PYTHON, a Python with torch 2.13"
    )
    return os.environ["LAUNCHPAD_MIDDLE_PYTHON"]


@contextlib.contextmanager
def memory_cgroup(megabytes):
    """Create a child of the current cgroup, and yield the command prefix that runs inside it."""
    own_cgroups = list_cgroup_directories(Path("/"), "memory")
    require(
        own_cgroups and os.access(own_cgroups[0], os.W_OK), "a memory cgroup that may be divided"
    )
    cgroup = Path(own_cgroups[0], f"launchpad-test-{uuid.uuid4().hex}")
    cgroup.mkdir()

    def try_remove():
        for pid in (cgroup / "cgroup.procs").read_text().split():
            with contextlib.suppress(OSError):
                os.kill(int(pid), signal.SIGKILL)
        with contextlib.suppress(OSError):
            cgroup.rmdir()
        return not cgroup.exists()

    try:
        limits = [cgroup / name for name in ("memory.limit_in_bytes", "memory.max")]
        require(any(map(Path.exists, limits)), "the memory controller")
        next(filter(Path.exists, limits)).write_text(str(megabytes * 2**20))
        for swap in (*cgroup.glob("memory.swappiness"), *cgroup.glob("memory.swap.max")):
            swap.write_text("0")
        yield ("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs"))
    finally:
        wait_for(try_remove, "the cgroup to empty")
