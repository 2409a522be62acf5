"""Runs benchmarks/job.py under a launcher, injects faults, and reads the events that it logs."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from launchers import LAUNCHERS

JOB = Path(__file__).with_name("job.py")
SAVE_EVERY = 30

interrupt_event = threading.Event()  # when set, interrupts the waits of all threads


class JobEvent(NamedTuple):
    kind: str  # "step" on rank 0, "fault", or "corrupt" if the checkpoint does not load
    pid: int
    at: float
    step: int


def wait_until[T](condition: Callable[[], T], description: str, timeout_s: float = 180) -> T:
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:.0f} s for {description}")
        if interrupt_event.wait(0.1):
            raise KeyboardInterrupt
    return value


class RunningJob:
    def __init__(self, command: Sequence[str], directory: Path) -> None:
        self.directory = directory
        self._events: list[JobEvent] = []
        self._read_bytes = 0
        (directory / "job-events").touch()
        env_overrides = {
            "VIRTUAL_ENV": sys.prefix,
            "XDG_STATE_HOME": str(directory),
            "TMPDIR": str(directory),
        }
        with (directory / "console").open("wb") as console:
            self.started_at = time.monotonic()
            self.process = psutil.Popen(
                command,
                cwd=directory,
                env=os.environ | env_overrides,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,  # a launcher may signal its own process group
            )

    @property
    def output(self) -> str:
        return (self.directory / "console").read_text(errors="replace")

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def read_events(self) -> list[JobEvent]:
        with (self.directory / "job-events").open("rb") as file:
            file.seek(self._read_bytes)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._read_bytes += len(line) + 1
            kind, pid, at, step = line.decode().split()
            self._events.append(JobEvent(kind, int(pid), float(at), int(step)))
        return self._events

    def wait[T](self, condition: Callable[[], T], description: str) -> T:
        """Wait for `condition`. Raise RuntimeError if the launcher exits first."""

        def check() -> T:
            if self.has_ended:
                raise RuntimeError(
                    f"the launcher ended before {description}:\n{self.output[-3000:]}"
                )
            return condition()

        return wait_until(check, description)

    def wait_for_first_step(self) -> float:
        return self.wait(self.read_events, "the first step")[0].at - self.started_at

    def wait_for_standby(self) -> None:
        """Under launchpad, wait until the standby is ready, disabled or dropped."""
        self.wait_for_first_step()
        for event_log in self.directory.glob(".launchpad/*/events.jsonl"):

            def is_standby_decided(path: Path = event_log) -> bool:
                attempt = path.read_text().rpartition("attempt-started")[2]
                return bool(re.search('"state": "(ready|off|dropped)"', attempt))

            self.wait(is_standby_decided, "the standby")

    def wait_for_save(self) -> None:
        """Wait for a full save interval of steps, so that there is a new checkpoint."""
        count = len(self.read_events())
        self.wait(lambda: len(self.read_events()) > count + SAVE_EVERY, "a checkpoint")

    def inject_fault(self, fault: str, rank: int, offset: int = 1, seconds: float = 0) -> None:
        """Make `rank` trigger `fault` when it is `offset` steps past a save."""
        (self.directory / "fault.tmp").write_text(f"{fault} {offset} {seconds}")
        (self.directory / "fault.tmp").rename(self.directory / f"fault-{rank}")

    def measure_step_s(self, seconds: float) -> float:
        first = len(self.read_events())
        time.sleep(seconds)
        events = self.read_events()[first:]
        return (events[-1].at - events[0].at) / (len(events) - 1)

    def list_processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def measure_memory_bytes(self) -> int:
        """Return the anonymous memory of all processes, with shared pages counted once."""
        rollups = (
            Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            for process in self.list_processes()
        )
        return sum(int(text.partition("Pss_Anon:")[2].split()[0]) * 1024 for text in rollups)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.suspend()  # otherwise it would restart the ranks
        processes = self.list_processes()
        for process in reversed(processes):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


@contextlib.contextmanager
def start_job(
    launcher: str,
    rank_count: int,
    *job_arguments: str,
    path: Path | None = None,
    command_prefix: Sequence[str] = (),
) -> Iterator[RunningJob]:
    """`path` is the launcher's executable, and `command_prefix` a command that runs it."""
    job = [str(JOB), f"--save-every={SAVE_EVERY}", *job_arguments]
    command = [*command_prefix, *LAUNCHERS[launcher].build_command(rank_count, job, path)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        run = RunningJob(command, Path(directory))
        try:
            yield run
        finally:
            run.kill()
