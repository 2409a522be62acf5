"""The worker group of `launchpad run`: one torchrun process and its ranks, from spawn to exit.

No rank runs the user's code before `start_attempt`. A standby is a worker group on which
`start_attempt` has not been called yet.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.host.processes import list_descendants, read_fields, read_proc, read_stat
from launchpad.probe.wire import SCHEDULER_SIGNALS, Message
from launchpad.supervisor.agent.launch_config import (
    ReservedPort,
    build_placement_env,
    build_rank_command,
    build_rank_env,
    build_script_arguments,
    build_torchrun_command,
    build_torchrun_env,
)
from launchpad.supervisor.agent.probe_server import ProbeServer
from launchpad.supervisor.agent.rank import Connection, ProbeClient, Rank
from launchpad.supervisor.agent.rank_output import TAIL_BYTES, RankOutput
from launchpad.supervisor.agent.worker_group import AttemptPlan, WorkerGroup, WorkerSpec
from launchpad.supervisor.runtime.child_processes import (
    Reaper,
    set_oom_score,
    signal_process_group,
    spawn_with_parent_death_pipe,
    wait_until,
)
from launchpad.supervisor.runtime.console import Console

_MAX_OOM_SCORE_ADJ = b"1000"
_EARLY_EXIT_POLL_INTERVAL_S = 0.5


class TorchrunWorkerGroup(WorkerGroup):
    ranks: dict[int, Rank]

    def __init__(
        self, worker_spec: WorkerSpec, port: ReservedPort, console: Console, reaper: Reaper
    ) -> None:
        super().__init__(worker_spec)
        self._log = bytearray()
        self._exit_code: int | None = None
        self._console, self._reaper = console, reaper
        self._plan: AttemptPlan | None = None
        self._discard_imports = False
        self._failed_children: set[tuple[int, int]] = set()
        self._starter_connections: dict[int, Connection] = {}
        self._oom_score = read_proc(os.getpid(), "oom_score_adj")
        self._probe_server = ProbeServer(self._handle_hello)
        self._address = self._probe_server.address
        self._temp_directory = Path(tempfile.gettempdir(), self._address)
        with suppress(OSError):
            self._temp_directory.mkdir(mode=0o700)
        self._torchrun = self._spawn_torchrun(port)
        self.torchrun_pid = self._torchrun.pid
        reaper.watch(self.torchrun_pid, self._on_torchrun_exit)
        set_oom_score(self.torchrun_pid, _MAX_OOM_SCORE_ADJ)
        asyncio.get_running_loop().add_reader(self._log_reader, self._read_torchrun_log)
        self._poll_early_exits()

    def _spawn_torchrun(self, port: ReservedPort) -> subprocess.Popen[bytes]:
        self._log_reader, log_writer = os.pipe()
        os.set_blocking(self._log_reader, False)
        previous_mask = signal.pthread_sigmask(
            signal.SIG_BLOCK,
            SCHEDULER_SIGNALS if self.launch_config.filters_scheduler_signals else (),
        )
        try:
            process, self._parent_death_pipe = spawn_with_parent_death_pipe(
                build_torchrun_command(
                    self.launch_config, port, self._address, self._temp_directory
                ),
                env=build_torchrun_env(self.launch_config),
                stdout=log_writer,
                stderr=log_writer,
                pass_fds=[port.socket.fileno()],
            )
        except OSError as error:
            raise LaunchpadError(
                f"cannot start {self.launch_config.python}: {error.strerror}",
                fix="pass a working Python interpreter with --python",
            ) from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            os.close(log_writer)
        return process

    @property
    def launcher_log(self) -> bytes:
        return bytes(self._log)

    @property
    def launcher_exit_code(self) -> int | None:
        return self._exit_code

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) == self.launch_config.rank_count

    def start_attempt(self, plan: AttemptPlan, *, discard_imports: bool) -> None:
        self._plan, self._discard_imports = plan, discard_imports
        set_oom_score(self.torchrun_pid, self._oom_score)
        for rank in self.ranks.values():
            if discard_imports:
                rank.output.discard_pending()
            self._start_rank_if_planned(rank)
            for probe in rank.probes:
                self._send_go(rank, probe)

    def send_signal(self, signal_number: int) -> None:
        if signal_number == signal.SIGKILL:
            self.was_killed = self.is_closing = True
        for rank in self.ranks.values():
            rank.send_signal(signal_number)

    def detach_children(self) -> None:
        """After all ranks exited with 0, make `close` leave their children running."""
        for rank in self.ranks.values():
            rank.send_signal(0)
            self._reaper.surviving_children.adopt(rank.process_groups, rank.parent_death_pipes)
            rank.process_groups, rank.parent_death_pipes = set(), []

    async def close(self, exit_timeout_s: float, kill_timeout_s: float) -> list[int]:
        self.is_closing = True
        if self._exit_code is None:
            signal_process_group(self.torchrun_pid, signal.SIGKILL)
        if not await wait_until(self._have_all_exited, exit_timeout_s):
            self.send_signal(signal.SIGKILL)
            await wait_until(self._have_all_exited, kill_timeout_s)
        self._read_torchrun_log()
        for rank in self.ranks.values():
            rank.read_pending()
            rank.close()
        for starter in self._starter_connections.values():
            starter.close()
        self._probe_server.close()
        asyncio.get_running_loop().remove_reader(self._log_reader)
        os.close(self._log_reader)
        os.close(self._parent_death_pipe)
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        return [rank.global_rank for rank in self.ranks.values() if rank.process_groups]

    def _have_all_exited(self) -> bool:
        self._reaper.reap(group for rank in self.ranks.values() for group in rank.process_groups)
        self.send_signal(0)
        return self._exit_code is not None and not any(
            rank.process_groups for rank in self.ranks.values()
        )

    def _on_torchrun_exit(self, exit_code: int) -> None:
        self._exit_code = self._torchrun.returncode = exit_code

    def _read_torchrun_log(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._log_reader, TAIL_BYTES)
            if not data:
                asyncio.get_running_loop().remove_reader(self._log_reader)
            self._log += data
            del self._log[:-TAIL_BYTES]

    def _handle_hello(self, connection: Connection, hello: Message) -> None:
        if hello["kind"] == "child":
            self.child_requests.receive(connection, hello)
        elif self.is_closing or (hello["kind"] == "rank" and hello["rank"] in self.ranks):
            connection.close()
        elif hello["kind"] == "rank":
            self._add_rank(connection, hello["rank"])
        else:
            local_rank = hello["rank"] - self.worker_spec.placement.first_rank
            self._add_probe(connection, self.ranks[local_rank], hello["group"])

    def _add_rank(self, starter: Connection, local_rank: int) -> None:
        parent_death_pipe, *torchrun_fds = starter.pop_descriptors()
        rank = self._register_rank(local_rank, starter.pid, torchrun_fds)
        self._starter_connections[local_rank] = starter
        rank.parent_death_pipes.append(parent_death_pipe)
        self._start_rank_if_planned(rank)

    def _register_rank(self, local_rank: int, pid: int, torchrun_fds: Sequence[int | None]) -> Rank:
        global_rank = self.worker_spec.placement.first_rank + local_rank
        output = RankOutput(
            self.launch_config.spec, self._console, global_rank, local_rank, torchrun_fds
        )
        rank = self.ranks[local_rank] = Rank(global_rank, local_rank, pid, output)
        self._reaper.watch(pid, lambda code: setattr(rank, "exit_code", code))
        return rank

    def _poll_early_exits(self) -> None:
        """Register ranks that died before they connected: only their zombies show them."""
        if self.has_all_ranks or self.is_closing or self._exit_code is not None:
            return
        asyncio.get_running_loop().call_later(_EARLY_EXIT_POLL_INTERVAL_S, self._poll_early_exits)
        previous_failures, self._failed_children = (
            self._failed_children,
            self._find_unreaped_failures(),
        )
        for local_rank, pid in previous_failures & self._failed_children:
            if local_rank not in self.ranks:
                self._start_rank_if_planned(self._register_rank(local_rank, pid, (None, None)))

    def _find_unreaped_failures(self) -> set[tuple[int, int]]:
        """Return (local rank, pid) for each child of torchrun that exited with an error.

        torchrun also runs programs during its imports, but does not sleep while they are zombies.
        """
        parent = self.torchrun_pid
        children = [pid for pid in list_descendants(parent) if _is_child(pid, parent)]
        parent_stat = read_stat(parent)
        if (
            len(children) != self.launch_config.rank_count
            or not parent_stat
            or parent_stat.state != "S"
        ):
            return set()
        return {
            (local_rank, pid)
            for local_rank, pid in enumerate(children)  # torchrun starts ranks in order
            if (stat := read_stat(pid)) and stat.has_exited and stat.exit_code
        }

    def _start_rank_if_planned(self, rank: Rank) -> None:
        if self._plan:
            set_oom_score(rank.pid, self._oom_score)
            self.listener.on_rank_started(rank)
            self.start_program(rank)

    def start_program(self, rank: Rank) -> None:
        """Tell the rank's starter process to exec the user's program.

        Before `start_attempt`, call this only for a rank that is known to load the probe, because
        the probe is what blocks it.
        """
        if rank.command or rank.local_rank not in self._starter_connections:
            return
        placement, store_port = self.worker_spec.placement, self.worker_spec.store_port
        store_address = (
            placement.master_addr if placement.node_count > 1 else "127.0.0.1",
            store_port,
        )
        args = (self._plan or AttemptPlan()).apply_argument_edit(self.launch_config.spec.args)
        command = build_rank_command(self.launch_config, rank.local_rank, args)
        identity = {"address": self._address, "rank": rank.global_rank, "group": rank.pid}
        env = build_rank_env(
            self.launch_config, self.attempt_number, {**identity, "store": store_address}
        )
        env |= build_placement_env(placement, rank.local_rank, store_port)
        env |= self._plan.env if self._plan else {}
        message = {"command": command, "env": env, "open_files": self.launch_config.open_file_limit}
        rank.command = command
        rank.output.pass_writers(
            lambda fds: self._starter_connections[rank.local_rank].send(message, fds)
        )

    def _add_probe(self, connection: Connection, rank: Rank, process_group: int) -> None:
        stack_dump_fd, signal_fd, *parent_death_pipes = connection.pop_descriptors()
        probe = ProbeClient(connection, stack_dump_fd, signal_fd)
        rank.parent_death_pipes += parent_death_pipes
        rank.process_groups.add(process_group)
        self.attach_probe(rank, probe)
        if self._plan:
            self._send_go(rank, probe)

    def _send_go(self, rank: Rank, probe: ProbeClient) -> None:
        assert self._plan is not None
        spec = self.launch_config.spec
        message: Message = {
            "kind": "go",
            "env": self._plan.env,
            "settings": self._plan.settings,
            "cold": self._discard_imports,
            "record_imports": self.launch_config.runs_python
            and spec.standby
            and not spec.observe_only,
        }
        args = self._plan.apply_argument_edit(spec.args)
        message["command"] = build_rank_command(self.launch_config, rank.local_rank, args)
        if message["command"] != rank.command:
            message["args"] = build_script_arguments(self.launch_config, rank.local_rank, args)
        probe.connection.send(message)


def _is_child(pid: int, parent: int) -> bool:
    return read_fields(pid, "status").get(b"PPid") == parent
