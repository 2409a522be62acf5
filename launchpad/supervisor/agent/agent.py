"""The agent of one node: starts, monitors and stops the local ranks on the leader's requests."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launchpad.host.disk_budget import enforce_disk_budgets
from launchpad.preflight.launch_checks import (
    PreflightResult,
    clear_communication_cache,
    retest_communication,
)
from launchpad.probe.wire import Message
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import write_private
from launchpad.serialization import encode_record
from launchpad.supervisor.agent.code_snapshot_manager import CodeSnapshotManager
from launchpad.supervisor.agent.launch_config import (
    LaunchConfig,
    Placement,
    ReservedPort,
    get_requested_port,
)
from launchpad.supervisor.agent.launchers.torchrun.standby import Standby
from launchpad.supervisor.agent.launchers.torchrun.worker_group import TorchrunWorkerGroup
from launchpad.supervisor.agent.node_info import NodeResult, RankResult
from launchpad.supervisor.agent.rank import Rank
from launchpad.supervisor.agent.rank_sampler import RankSampler
from launchpad.supervisor.agent.worker_group import (
    AttemptPlan,
    WorkerGroup,
    WorkerGroupListener,
    WorkerSpec,
)
from launchpad.supervisor.runtime import heap
from launchpad.supervisor.runtime.child_processes import Reaper, wait_until
from launchpad.supervisor.runtime.console import Console
from launchpad.supervisor.runtime.terminal_output import get_debugger_env
from launchpad.supervisor.runtime.threads import run_in_thread
from launchpad.watchdog.flight_recorder import get_collective_signatures
from launchpad.watchdog.observations import Inspection, Sample
lazy from launchpad.diagnosis.attempt_diagnosis import aborts_on_timeout, find_fatal_line
lazy from launchpad.preflight.cross_node import join_all_reduce_test
lazy from launchpad.supervisor.agent.launchers.wrapped.command_supervisor import CommandSupervisor

EventListener = Callable[[int | None, Message], None]  # global rank, or None for a node event

# A node that cannot reach the leader stops its ranks after this long without a new collective.
DISCONNECTED_STALL_TIMEOUT_S = 4.0
_MONITOR_INTERVAL_S = 0.5
_SAMPLE_TIMEOUT_S = 0.1
_ASSUME_TRAINING_AFTER_S = 30
_CHILD_EXIT_TIMEOUT_S = 1.0
_ORPHAN_TIMEOUT_S = 3.0
_MAX_LISTED_PIDS = 8
_KILL_TIMEOUT_S = 120
_JOB_TAIL_BYTES = 4 * 1024 * 1024  # the log tails of all ranks together
_MIN_RANK_TAIL_BYTES = 4096
_FORWARDED_KINDS = ("first-step", "raised", "exiting", "capability-lost")


class Agent:
    """Owns this node's worker group, standby and code snapshot.

    The leader calls the methods in `REMOTE_METHODS`: directly on node 0, and by RPC on the other
    nodes. Events go back to the leader through `listener`.
    """

    def __init__(
        self, launch_config: LaunchConfig, preflight_result: PreflightResult, console: Console
    ) -> None:
        self.listener: EventListener = lambda rank, message: None
        self.spec = launch_config.spec
        self._launch_config, self._preflight_result = launch_config, preflight_result
        self._console = console
        self._run_directory: RunDirectory
        console.logs.node_count = launch_config.spec.nodes
        self._reaper = Reaper()
        self.code_snapshot = CodeSnapshotManager(
            self.spec, console, self._emit_code_snapshot_warning
        )
        self._standby = Standby(
            lambda **state: self._emit(None, "standby", **state),
            self.code_snapshot.read_original_source,
        )
        self._ports: dict[int, ReservedPort] = {}  # by attempt number
        self._next_store_port = 0
        self._worker_group: WorkerGroup | None = None
        self._command_supervisor: CommandSupervisor | None = None
        self._sampler: RankSampler | None = None
        self._monitor_task: asyncio.Task[None] | None = None
        self._stop_task: asyncio.Task[NodeResult] | None = None
        self._reported_exits: set[Rank | None] = set()
        self._started_at = self._progress_at = 0.0
        self._progress_count = self._launched_count = 0

    def set_run_directory(self, run_directory: RunDirectory) -> None:
        """Use the leader's run directory, and create it if the file system is not shared."""
        self._run_directory = run_directory
        self._launch_config = replace(self._launch_config, run_id=run_directory.id)
        with suppress(OSError):
            run_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def reserve_store_ports(self, attempt_number: int) -> tuple[int, int]:
        """On node 0, return the TCPStore ports of this attempt and of the next one's standby."""
        is_public = self.spec.nodes > 1 or self.spec.observe_only or self.spec.no_python
        requested_port = 0 if attempt_number else get_requested_port(self.spec)
        for port_attempt, preferred_port in (
            (attempt_number, requested_port),
            (attempt_number + 1, 0),
        ):
            if port_attempt not in self._ports:
                self._ports[port_attempt] = ReservedPort(preferred_port, is_public=is_public)
        if requested_port not in (0, self._ports[attempt_number].number):
            self._console.log(
                f"port {requested_port} is in use, so the job uses "
                f"{self._ports[attempt_number].number}"
            )
        return self._ports[attempt_number].number, self._ports[attempt_number + 1].number

    async def start_workers(
        self, attempt_number: int, plan: AttemptPlan, placement: Placement, ports: tuple[int, int]
    ) -> bool:
        """Start the local ranks of an attempt. Return whether they come from a warm standby."""
        if placement.group_rank:
            self._console.logs.begin_attempt(
                self._run_directory, attempt_number, placement.group_rank
            )
        env = get_debugger_env() | self._launch_config.env | self._preflight_result.env
        launch_config = replace(self._launch_config, env=env)
        if not (plan.wrap_config and plan.wrap_config.continues_command):
            # Children left by ranks that exited with 0 in an attempt that did not succeed.
            self._reaper.surviving_children.kill()
            self._console.prepare_restart()
            version, group_rank = plan.code_version, placement.group_rank
            code = self.code_snapshot.prepare_attempt(
                self._run_directory, version, group_rank, attempt_number
            )
            launch_config = replace(launch_config, rewrite=code.rewrite)
            plan = replace(plan, env=plan.env | code.env)
        store_port, self._next_store_port = ports
        worker_spec = WorkerSpec(launch_config, attempt_number, placement, store_port)
        standby, stale_reason = self._standby.pop_worker_group(worker_spec)
        is_warm = bool(standby and not stale_reason and self._standby.is_warm(standby))
        if standby and stale_reason:
            self._console.log(f"the standby repeats its imports, as {stale_reason}")
        worker_group = (
            await self._create_wrapped_group(worker_spec, plan)
            if plan.wrap_config
            else standby or self._spawn_torchrun(worker_spec)
        )
        self._worker_group = worker_group
        worker_group.listener = WorkerGroupListener(
            self._on_rank_started,
            self._on_message,
            self._on_disconnect,
            on_exit=lambda: self._poll_exits(worker_group),
            on_node_event=lambda message: self.listener(None, message),
        )
        self._reported_exits, self._stop_task = set(), None
        self._started_at = self._progress_at = time.monotonic()
        self._progress_count = self._launched_count = 0
        worker_group.start_attempt(plan, discard_imports=stale_reason is not None)
        if attempt_number:
            heap.schedule_trim()
        self._sampler = RankSampler(worker_group, self.code_snapshot.read_source_line)
        self._monitor_task = asyncio.ensure_future(
            self._monitor_workers(worker_group, self._sampler)
        )
        return is_warm

    async def _create_wrapped_group(
        self, worker_spec: WorkerSpec, plan: AttemptPlan
    ) -> WorkerGroup:
        if not (plan.wrap_config and plan.wrap_config.continues_command):
            await self._close_command(kill=True)
        if self._command_supervisor is None:
            self._command_supervisor = CommandSupervisor(
                worker_spec, plan, self._console, self._reaper
            )
        return self._command_supervisor.create_worker_group(worker_spec)

    async def resume_command(self) -> int | None:
        """Let the wrapped command continue. Return the signature of its next job, if any."""
        return await self._command_supervisor.resume_command() if self._command_supervisor else None

    async def _close_command(self, kill: bool) -> None:
        command_supervisor, self._command_supervisor = self._command_supervisor, None
        if command_supervisor:
            await command_supervisor.close(kill)

    def send_to_probes(self, message: Message) -> None:
        """Send `message` to the probe with the message's `pid`, or to all if it has none."""
        if self._worker_group and message["kind"] == "answer":
            self._worker_group.child_requests.send_answer(message)
        if "pid" not in message:  # a request to save or to stop
            self._console.extend_buffers()
        for probe in self._worker_group.iter_probes() if self._worker_group else ():
            if message.get("pid", probe.pid) == probe.pid:
                probe.connection.send(message)

    def signal_ranks(self, signal_number: int, with_children: bool) -> None:
        self._console.extend_buffers()
        for rank in self._list_ranks():
            if with_children:
                rank.send_signal(signal_number)
            else:
                rank.signal_training_process(signal_number)

    async def sample_ranks(self) -> list[Sample]:
        samples = await self._sampler.sample_ranks(_SAMPLE_TIMEOUT_S) if self._sampler else []
        if self._console.is_blocking_ranks:
            samples = [replace(sample, is_output_blocked=True) for sample in samples]
        launched_count = sum(sample.launched_count for sample in samples)
        if launched_count != self._launched_count:
            self._progress_count += 1
            self._launched_count, self._progress_at = launched_count, time.monotonic()
        return samples

    async def is_making_progress(self) -> bool:
        """Return whether a local rank launched a collective in `DISCONNECTED_STALL_TIMEOUT_S`."""
        await self.sample_ranks()
        return (
            self._worker_group is not None
            and time.monotonic() - self._progress_at < DISCONNECTED_STALL_TIMEOUT_S
        )

    async def inspect_ranks(self, with_children: bool) -> Inspection:
        assert self._sampler is not None
        return await self._sampler.inspect_ranks(with_children)

    def save_recorder_dumps(self, attempt_number: int, name: str) -> None:
        for rank, dump in self._sampler.get_recorder_dumps().items() if self._sampler else ():
            directory = self._run_directory.get_attempt_directory(attempt_number)
            write_private(directory / f"{name}-recorder-{rank}.json", dump.encode())

    async def recheck_comms(self) -> list[str]:
        """Repeat the communication test, apply its workaround, and return its messages."""
        messages: list[str] = []
        launch_config, preflight_result = self._launch_config, self._preflight_result
        workaround_env = await run_in_thread(
            lambda: retest_communication(
                self.spec,
                launch_config.python,
                launch_config.env,
                preflight_result,
                messages.append,
            )
        )
        self._preflight_result = replace(
            preflight_result, env=preflight_result.env | workaround_env
        )
        return messages

    def invalidate_comms_cache(self) -> None:
        clear_communication_cache(self.spec, self._launch_config.python, self._launch_config.env)

    async def find_free_port(self) -> int:
        port = ReservedPort(is_public=True)
        port.close()
        return port.number

    async def join_all_reduce_test(self, test_arguments: dict[str, Any]) -> dict[str, Any]:
        launch_config, preflight_result = self._launch_config, self._preflight_result
        return await run_in_thread(
            lambda: join_all_reduce_test(
                self.spec,
                launch_config.python,
                launch_config.env,
                preflight_result,
                **test_arguments,
            )
        )

    async def stop_workers(self, signal_number: int, wait_for_exiting: bool) -> NodeResult:
        """Signal the ranks and wait for their exit. `kill_workers` shortens the wait.

        A `signal_number` of 0 only waits. Unless `wait_for_exiting` is set, a rank that has already
        run its exit handlers is killed.
        """
        if self._worker_group is None:
            return NodeResult([], "", None)
        self._stop_task = self._stop_task or asyncio.ensure_future(
            self._stop_worker_group(self._worker_group, signal_number, wait_for_exiting)
        )
        return await asyncio.shield(self._stop_task)

    async def _stop_worker_group(
        self, worker_group: WorkerGroup, signal_number: int, wait_for_exiting: bool
    ) -> NodeResult:
        self._poll_exits(worker_group)
        if self._monitor_task:
            self._monitor_task.cancel()
        if self._sampler:
            self._sampler.close()
        worker_group.is_closing = True
        if signal_number:
            self.send_to_probes({"kind": "stopping", "signal": signal_number})
            worker_group.send_signal(signal_number)
            worker_group.send_signal(signal.SIGCONT)

        def have_ranks_exited() -> bool:
            for rank in worker_group.ranks.values():
                # Its exit handlers have run: it is alive only because it handles the signal.
                if not wait_for_exiting and rank.probe and "exiting" in rank.probe.latest_messages:
                    rank.signal_training_process(signal.SIGKILL)
            return worker_group.was_killed or all(
                rank.poll() is not None and (not signal_number or rank.probe is None)
                for rank in worker_group.ranks.values()
            )

        await wait_until(have_ranks_exited)
        if (
            not signal_number
            and not worker_group.was_killed
            and isinstance(worker_group, TorchrunWorkerGroup)
        ):
            worker_group.detach_children()
        unkillable_ranks = await worker_group.close(_CHILD_EXIT_TIMEOUT_S, _KILL_TIMEOUT_S)
        worker_group.child_requests.close()
        self._worker_group = None
        for attempt_number in [key for key in self._ports if key <= worker_group.attempt_number]:
            self._ports.pop(attempt_number).close()
        placement = worker_group.worker_spec.placement
        if not self.spec.wrap:
            directory = self._run_directory.get_attempt_directory(worker_group.attempt_number)
            write_private(
                directory / f"torchrun-{placement.group_rank}.txt", worker_group.launcher_log
            )
        tail_bytes = max(
            _JOB_TAIL_BYTES // (worker_group.world_size or placement.node_count),
            _MIN_RANK_TAIL_BYTES,
        )
        rank_results = [
            RankResult(
                rank=rank.global_rank,
                log_tail=rank.read_log_tail()[-tail_bytes:].decode(errors="replace"),
                exit_code=rank.exit_code,
                step_count=rank.step_count,
                has_exited=rank.global_rank not in unkillable_ranks,
            )
            for _, rank in sorted(worker_group.ranks.items())
        ]
        memory_use = self._sampler.get_memory_use() if self._sampler else None
        return NodeResult(
            rank_results,
            worker_group.launcher_log[-tail_bytes:].decode(errors="replace"),
            memory_use,
        )

    def kill_workers(self) -> None:
        if self._worker_group:
            self._worker_group.send_signal(signal.SIGKILL)

    def discard_standby(self) -> None:
        self._standby.discard()

    async def abort_workers(self, succeeded: bool = False) -> None:
        """Kill the local ranks without waiting for a stop request from the leader."""
        self._standby.discard()
        self.kill_workers()
        await self.stop_workers(signal.SIGKILL, wait_for_exiting=False)
        await self._close_command(kill=not succeeded)
        if not succeeded:
            self._reaper.surviving_children.kill()

    async def close(self, kill_orphans: bool) -> None:
        await self.abort_workers(succeeded=not kill_orphans)
        await self._standby.wait_for_discarded()
        await self.code_snapshot.close()
        if kill_orphans:
            await self._reaper.kill_orphans(_ORPHAN_TIMEOUT_S)
            self._console.drain_inherited_pipes()
        else:
            await self._release_surviving_children()

    async def _release_surviving_children(self) -> None:
        pids = await self._reaper.wait_for_exiting_orphans(_ORPHAN_TIMEOUT_S)
        try:
            self._reaper.surviving_children.release(self._console.drain_inherited_pipes())
        except OSError as error:
            self._console.log(f"warning: cannot keep the script's children running: {error}")
            return
        if pids:
            pid_list = ", ".join(map(str, pids[:_MAX_LISTED_PIDS]))
            suffix = ", ..." if len(pids) > _MAX_LISTED_PIDS else ""
            self._console.log(f"the script's child processes keep running (pid {pid_list}{suffix})")

    def _list_ranks(self) -> list[Rank]:
        return list(self._worker_group.ranks.values()) if self._worker_group else []

    def _spawn_torchrun(self, worker_spec: WorkerSpec) -> TorchrunWorkerGroup:
        if worker_spec.attempt_number not in self._ports:  # ranks use only node 0's store
            self._ports[worker_spec.attempt_number] = ReservedPort()
        return TorchrunWorkerGroup(
            worker_spec, self._ports[worker_spec.attempt_number], self._console, self._reaper
        )

    def _emit(self, rank: int | None, kind: str, **fields: object) -> None:
        self.listener(rank, {"kind": kind, **fields})

    def _emit_code_snapshot_warning(self, text: str) -> None:
        self._emit(None, "warning", topic="code-snapshot", ranks=[], text=text)

    def _on_rank_started(self, rank: Rank) -> None:
        will_abort = aborts_on_timeout(self._launch_config.env)

        def on_output(lines: bytes) -> None:
            # Require a pending collective, because a script may just print an old log.
            sample = rank.probe.latest_messages.get("sample", {}) if rank.probe else {}
            if will_abort and sample.get("waiting") and (line := find_fatal_line(lines)):
                self._emit(rank.global_rank, "doomed", line=line)

        assert self._worker_group is not None
        rank.output.start_reading(on_output)
        self._emit(
            rank.global_rank, "rank-started", pid=rank.pid, world_size=self._worker_group.world_size
        )

    def _on_message(self, rank: int, message: Message) -> None:
        kind, worker_group = message["kind"], self._worker_group
        if kind == "raised":
            self._console.extend_buffers()
        if kind == "imports" and worker_group:
            local_rank = rank - worker_group.worker_spec.placement.first_rank
            self._standby.record_import_plan(
                worker_group.attempt_number, local_rank, message.pop("plan")
            )
        elif kind == "audit":
            self._emit(rank, kind, signatures=get_collective_signatures(message.pop("entries")))
        elif kind in _FORWARDED_KINDS or kind.startswith("checkpoint"):
            self.listener(rank, message)

    def _on_disconnect(self, rank: Rank) -> None:
        worker_group = self._worker_group

        async def wait_for_exit() -> None:
            await wait_until(lambda: rank.poll() is not None, _MONITOR_INTERVAL_S)
            if worker_group is not None and worker_group is self._worker_group:
                self._poll_exits(worker_group)

        rank.disconnect_task = asyncio.ensure_future(wait_for_exit())

    def _poll_exits(self, worker_group: WorkerGroup) -> None:
        self._reaper.reap()
        for rank in list(worker_group.ranks.values()):
            rank.poll_handled_signals()
            if rank not in self._reported_exits and rank.poll() is not None:
                self._reported_exits.add(rank)
                rank.read_pending()
                stop_signal, signalled_at = rank.handled_stop_signal or (None, 0.0)
                is_recent = (
                    time.monotonic() - signalled_at < self._launch_config.spec.shutdown_timeout
                )
                stop_signal = stop_signal if is_recent else None
                self._emit(rank.global_rank, "exited", code=rank.exit_code, asked_by=stop_signal)
        if (
            None not in self._reported_exits
            and (code := worker_group.launcher_exit_code) is not None
        ):
            self._reported_exits.add(None)
            self._emit(None, "launcher-exited", code=code)

    async def _monitor_workers(self, worker_group: WorkerGroup, sampler: RankSampler) -> None:
        next_worker_spec = replace(
            worker_group.worker_spec,
            attempt_number=worker_group.attempt_number + 1,
            store_port=self._next_store_port,
        )
        spec, was_training = self._launch_config.spec, False
        while True:
            await asyncio.sleep(_MONITOR_INTERVAL_S)
            self._poll_exits(worker_group)
            with self._console.suppress_errors("the disk budget"):
                self._console.logs.enforce_limit()
                enforce_disk_budgets()
            with self._console.suppress_errors("the memory monitor"):
                standby_bytes = self._standby.size_bytes if self._standby.worker_group else 0
                for warning in sampler.check_memory(standby_bytes):
                    self._emit(None, "warning", **encode_record(warning))
            if not isinstance(worker_group, TorchrunWorkerGroup):
                continue
            # One interval late, so that the import plan includes the first step's imports.
            if was_training and spec.standby and not spec.observe_only and not self._reported_exits:
                with self._console.suppress_errors("the standby"):
                    self._standby.maintain(
                        worker_group, lambda: self._spawn_torchrun(next_worker_spec)
                    )
            was_training = worker_group.has_all_ranks and (
                any(rank.step_count for rank in worker_group.ranks.values())
                or self._progress_count >= 4
                or time.monotonic() - self._started_at > _ASSUME_TRAINING_AFTER_S
            )


# The keys are the method names in the RPC protocol between nodes.
REMOTE_METHODS: dict[str, Callable[..., Any]] = {
    "start": Agent.start_workers,
    "tell": Agent.send_to_probes,
    "signal_ranks": Agent.signal_ranks,
    "sample": Agent.sample_ranks,
    "inspect": Agent.inspect_ranks,
    "stop": Agent.stop_workers,
    "kill": Agent.kill_workers,
    "drop_standby": Agent.discard_standby,
    "save_recorder_dumps": Agent.save_recorder_dumps,
    "recheck_comms": Agent.recheck_comms,
    "forget_comms_pass": Agent.invalidate_comms_cache,
    "free_port": Agent.find_free_port,
    "join_trial": Agent.join_all_reduce_test,
    "let_command_go_on": Agent.resume_command,
}
REMOTE_METHOD_NAMES = {method: name for name, method in REMOTE_METHODS.items()}
