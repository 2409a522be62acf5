"""Starts, suspends and terminates a wrapped command: all of its processes except the ranks."""

import os
import resource
import signal
from collections.abc import Collection
from functools import partial

from launchpad.errors import LaunchpadError
from launchpad.host.processes import list_descendants, read_fields, read_proc, read_stat
from launchpad.probe.wire import WRAP_VARIABLE
from launchpad.supervisor.agent.launch_config import PROBE_DIRECTORY
from launchpad.supervisor.agent.rank_output import RankOutput
from launchpad.supervisor.agent.worker_group import WorkerSpec
from launchpad.supervisor.runtime.child_processes import (
    Reaper,
    signal_process_group,
    signal_processes,
    spawn_with_parent_death_pipe,
    wait_until,
)
from launchpad.supervisor.runtime.console import Console

_MAX_GRACE_PERIOD_S = 10.0
_KILL_TIMEOUT_S = 10.0
_SHM_MANAGER_COMM = b"torch_shm_manag\n"  # gets no SIGTERM: it cleans up after the ranks exit


def build_command_env(worker_spec: WorkerSpec, address: str) -> dict[str, str]:
    user_env, placement = worker_spec.launch_config.env, worker_spec.placement
    site_directory = str(PROBE_DIRECTORY / "site")
    defaults = {"PYTHONUNBUFFERED": "1"}  # stdout is now a pipe, but may have been a terminal
    overrides = {
        WRAP_VARIABLE: f"{address}:{site_directory}",
        "PYTHONPATH": os.pathsep.join(filter(None, [site_directory, user_env.get("PYTHONPATH")])),
        "TORCHELASTIC_RESTART_COUNT": str(worker_spec.attempt_number),
    }
    rendezvous_env = {"MASTER_PORT": str(worker_spec.store_port)}
    if placement.node_count > 1:
        rendezvous_env |= {
            "MASTER_ADDR": placement.master_addr,
            "NNODES": str(placement.node_count),
            "NODE_RANK": str(placement.group_rank),
        }
    # torchrun reads each of its flags from a PET_ variable.
    rendezvous_env |= {f"PET_{name}": value for name, value in rendezvous_env.items()}
    if placement.node_count > 1:
        overrides |= rendezvous_env
    elif worker_spec.attempt_number:  # the default port may have caused the failure
        defaults |= rendezvous_env
    return defaults | user_env | overrides


class CommandProcess:
    def __init__(
        self, worker_spec: WorkerSpec, env: dict[str, str], console: Console, reaper: Reaper
    ) -> None:
        self.exit_code: int | None = None
        self._spec, self._reaper = worker_spec.launch_config.spec, reaper
        self._rewrite = worker_spec.launch_config.rewrite
        self._suspended_pids: set[int] = set()
        self._parent_death_pipes: list[tuple[int, int]] = []  # process group ID, and descriptor
        self.output = RankOutput(self._spec, console, None, 0)
        self.output.pass_writers(
            lambda fds: self._start(env, fds, worker_spec.launch_config.open_file_limit)
        )
        self.output.start_reading()

    def _start(self, env: dict[str, str], fds: list[int], open_file_limit: int) -> None:
        argv = self._rewrite.apply([self._spec.script, *self._spec.args])
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        restore_limit = partial(
            resource.setrlimit, resource.RLIMIT_NOFILE, (open_file_limit, limits[1])
        )
        try:
            self._process, pipe = spawn_with_parent_death_pipe(
                argv, env=env, stdout=fds[0], stderr=fds[1], preexec_fn=restore_limit
            )
        except OSError as error:
            raise LaunchpadError(
                f"cannot run {argv[0]}: {error.strerror}", fix="check its path and its #! line"
            ) from None
        self.pid = self._process.pid
        self._parent_death_pipes.append((self.pid, pipe))

    def record_exit(self, code: int) -> None:
        self.exit_code = self._process.returncode = code

    def add_parent_death_pipe(self, process_group: int, fd: int) -> None:
        """Keep `fd` open until the command ends: the group may hold the next job's launcher."""
        for pair in [
            pair for pair in self._parent_death_pipes[1:] if not signal_process_group(pair[0], 0)
        ]:
            self._parent_death_pipes.remove(pair)
            os.close(pair[1])
        self._parent_death_pipes.append((process_group, fd))

    def list_pids(self, skip: Collection[int] = ()) -> list[int]:
        """Return the command's running processes, parents first.

        Orphans are reparented to the agent, so this lists all of its descendants, except for the
        agent's helper processes, which share its session.
        """
        stats = ((pid, read_stat(pid)) for pid in list_descendants(os.getpid(), skip=skip))
        agent_session = os.getsid(0)
        return [
            pid
            for pid, stat in stats
            if stat and stat.session != agent_session and not stat.has_exited
        ]

    def read_cpu_s(self) -> float:
        return sum(stat.cpu_s for stat in map(read_stat, self.list_pids()) if stat)

    def count_io_bytes(self) -> int:
        counters = (read_fields(pid, "io") for pid in self.list_pids())
        return sum(fields.get(b"rchar", 0) + fields.get(b"wchar", 0) for fields in counters)

    def suspend(self, rank_pids: Collection[int]) -> None:
        """Send SIGSTOP to all processes except the ranks and their descendants.

        Otherwise the launcher could kill a rank during a save, and the shell script could start its
        next command.
        """
        if self._suspended_pids or self._spec.observe_only:
            return
        while new_pids := [
            pid for pid in self.list_pids(skip=rank_pids) if pid not in self._suspended_pids
        ]:
            self._suspended_pids.update(new_pids)
            signal_processes(new_pids, signal.SIGSTOP)

    def resume(self) -> None:
        suspended_pids, self._suspended_pids = self._suspended_pids, set()
        signal_processes(suspended_pids, signal.SIGCONT)

    async def terminate(self, kill_pids: Collection[int]) -> None:
        """Send SIGTERM, so that shell traps run, and SIGKILL after the grace period.

        `kill_pids` get SIGKILL immediately, because they could save an unmonitored checkpoint.
        """

        def have_all_exited() -> bool:
            self._reaper.reap()
            return not self.list_pids()

        def kill_remaining() -> bool:
            signal_processes(self.list_pids(), signal.SIGKILL)
            return have_all_exited()

        self.output.hide()  # only the launcher's error report can follow
        pids = self.list_pids()
        signal_processes([pid for pid in pids if pid in kill_pids], signal.SIGKILL)
        sigterm_pids = [pid for pid in pids if read_proc(pid, "comm") != _SHM_MANAGER_COMM]
        signal_processes(sigterm_pids, signal.SIGTERM)
        signal_processes(pids, signal.SIGCONT)
        if not await wait_until(
            have_all_exited, min(self._spec.shutdown_timeout, _MAX_GRACE_PERIOD_S)
        ):
            await wait_until(kill_remaining, _KILL_TIMEOUT_S)

    def close(self) -> None:
        self.output.close()
        self._reaper.surviving_children.adopt((), (pipe for _, pipe in self._parent_death_pipes))
