"""Finds the processes of a wrapped command that use torch but did not load the probe."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from launchpad.host import pidfd
from launchpad.host.processes import read_environment, read_proc, read_stat
from launchpad.supervisor.agent.launchers.wrapped.command_process import CommandProcess
from launchpad.supervisor.agent.launchers.wrapped.exit_tracker import ExitTracker
from launchpad.supervisor.agent.launchers.wrapped.job_matching import read_context
from launchpad.supervisor.agent.launchers.wrapped.python_process import PythonProcess

_STARTUP_HOOK_DIRECTORY = Path(__file__).with_name("startup_hook")
_PRINT_SITE_PACKAGES = 'import sysconfig; print(sysconfig.get_path("purelib"))'
_SCAN_INTERVAL_S = 0.25  # importing torch and exiting takes longer
_TORCH_EXTENSION = re.compile(rb"/torch/_C\.[^/\n]*so\b")
_CRASH_OUTPUT = re.compile(
    rb"Traceback \(most recent call last\)|\bKilled\b|Segmentation fault|core dumped"
)


class UnprobedProcessScanner:
    def __init__(
        self,
        command: CommandProcess,
        command_env: Mapping[str, str],
        exit_tracker: ExitTracker,
        warn: Callable[[str], None],
    ) -> None:
        self._command, self._command_env = command, command_env
        self._exit_tracker, self._warn = exit_tracker, warn
        self._unprobed_pids: set[int] = set()
        self._reported_interpreters: set[str] = set()
        self._next_scan_at = 0.0

    def scan(self, probed: Mapping[int, PythonProcess], rank_pids: set[int]) -> None:
        """Track each new unprobed process, except for the descendants of ranks."""
        if time.monotonic() < self._next_scan_at:
            return
        self._next_scan_at = time.monotonic() + _SCAN_INTERVAL_S
        self._unprobed_pids = set(filter(read_stat, self._unprobed_pids))
        for pid in self._command.list_pids(skip=rank_pids | self._unprobed_pids):
            stat = None if pid in probed else read_stat(pid)
            if stat is None or stat.is_fork or stat.parent_pid in self._unprobed_pids:
                continue
            if _TORCH_EXTENSION.search(read_proc(pid, "maps")):
                self._track(pid)

    def _track(self, pid: int) -> None:
        descriptor = pidfd.open_pidfd(pid)
        command = tuple(os.fsdecode(read_proc(pid, "cmdline")).rstrip("\0").split("\0"))
        cwd = os.path.realpath(f"/proc/{pid}/cwd")
        process = PythonProcess(pid, None, command, command[0], command[1:], {}, cwd)
        process.context = read_context(process, self._command_env)
        self._unprobed_pids.add(pid)
        tracked = self._exit_tracker.add(process, process)
        # An inline program, such as a check for CUDA, may be expected to fail.
        tracked.is_job = process.is_spawned or command[1:2] != ("-c",)
        tracked.is_diagnosed = pid == self._command.pid
        tracked.descriptor = descriptor
        tracked.read_exit_code = lambda: self._read_exit_code(descriptor)
        if (python := _find_interpreter(process)) not in self._reported_interpreters:
            self._reported_interpreters.add(python)
            self._warn(_format_warning(process, python))

    def _read_exit_code(self, descriptor: int | None) -> int | None:
        if descriptor is not None and (code := pidfd.read_exit_code(descriptor)) is not None:
            return code
        self._command.output.read_pending()
        return 1 if _CRASH_OUTPUT.search(self._command.output.tail) else None


def _find_interpreter(process: PythonProcess) -> str:
    """Keep symlinks unresolved, since a virtual environment's interpreter is one."""
    name, search_path = process.command[0], read_environment(process.pid).get("PATH", os.defpath)
    if os.sep in name:
        return os.path.join(process.cwd, name)
    return shutil.which(name, path=search_path) or "python"


def _format_warning(process: PythonProcess, python: str) -> str:
    program = " ".join([process.name, *process.args[:1]])
    hook_files = f"{shlex.quote(str(_STARTUP_HOOK_DIRECTORY))}/launchpad*"
    print_site_packages = shlex.join([python, "-c", _PRINT_SITE_PACKAGES])
    return (
        f"{program} uses torch but did not load launchpad's probe, so it is not watched or "
        "restarted. Do not run Python with -I, -E or -S, or with an emptied environment. If the "
        "command overwrites PYTHONPATH, extend it instead (PYTHONPATH=DIR:$PYTHONPATH), or install "
        f'the startup hook once: cp {hook_files} "$({print_site_packages})"'
    )
