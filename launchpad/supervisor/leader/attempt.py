"""Monitors one attempt on the leader, from the start of its ranks until all have exited."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from launchpad.diagnosis.evidence import AttemptEvidence, TerminationReason
from launchpad.probe.wire import Message
from launchpad.supervisor.agent.agent import DISCONNECTED_STALL_TIMEOUT_S, Agent
from launchpad.supervisor.agent.node_info import NodeResult
from launchpad.supervisor.leader.attempt_recorder import AttemptRecorder
from launchpad.supervisor.leader.rank_exit_tracker import RankExitTracker
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.supervisor.runtime.child_processes import wait_until
from launchpad.supervisor.runtime.signals import StopRequest
from launchpad.supervisor.runtime.threads import run_in_thread
from launchpad.watchdog.formatting import describe_stall
from launchpad.watchdog.stall_policy import StallLimits
from launchpad.watchdog.watchdog import Watchdog

NodeResults = dict[int, NodeResult]  # by node rank

_POLL_INTERVAL_S = 0.25
_LIVE_STATUS_INTERVAL_S = 2.0
_SAVE_FRACTION_OF_NOTICE = 0.7
_RESTART_GRACE_S = 2.0  # for peers of a failed rank that catch SIGTERM
_GRACE_AFTER_SAVE_S = 10.0  # Lightning's SIGTERM handler runs a collective, and can deadlock
_ROOT_CAUSE_TIMEOUT_S = 2.0
# After its exit handlers, a rank that raised can hang on unfinished collectives.
_TEARDOWN_TIMEOUT_S = 5.0
_PEER_ERROR_TIMEOUT_S = 1.0  # the other ranks' NCCL errors show which one is missing


@dataclass(frozen=True)
class AttemptResult:
    evidence: AttemptEvidence
    succeeded: bool
    # A signal that only the ranks received, and after which they exited with code 0.
    interrupt_signal: int | None
    lost_nodes: list[int]
    step_count: int
    lost_step_count: int
    unkillable_ranks: list[int]
    next_job_signature: int | None  # of the next job that a wrapped command has launched
    exception_stacks: dict[int, tuple[str, ...]]


class Attempt:
    def __init__(self, context: RunContext) -> None:
        self._context, self._spec = context, context.spec
        self._agent_group, self._reporter = context.agent_group, context.reporter
        limits = StallLimits(
            idle_timeout_s=context.spec.idle_timeout,
            hang_timeout_s=context.spec.hang_timeout,
            may_end_suspected_hang=context.spec.max_restarts > 0
            and (context.spec.rerun or not context.wrapped_jobs.has_multiple_jobs),
            may_kill=not context.spec.observe_only,
        )
        self._watchdog = Watchdog(
            context.agent_group,
            context.reporter,
            limits,
            context.stall_history,
            lambda: context.checkpoint_manager.can_resume,
        )
        self._exit_tracker = RankExitTracker(lambda: context.agent_group.world_size)
        self._recorder = AttemptRecorder(context)
        self._state_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._launcher_exit: tuple[int, int] | None = None  # node rank and exit code
        self._finished_nodes: set[int] = set()  # whose wrapped command exited or left this job
        self._next_job_signature: int | None = None
        self._termination_reason: TerminationReason | None = None
        self._is_marked_failed = self._is_stopping = False
        context.agent_group.listener = self._on_message
        context.signal_handler.on_change = self._state_changed.set

    async def wait_for_result(self) -> AttemptResult:
        context, watchdog_task = self._context, self._start_task(self._run_watchdog())
        self._start_task(self._run_maintenance())
        try:
            while not (self._is_done() or self._has_failed() or context.signal_handler.request):
                await self._state_changed.wait()
                self._state_changed.clear()
            watchdog_task.cancel()
            self._recorder.status_writer.record_stop(self._watchdog)
            request = await context.signal_handler.wait_for_classification()
            is_finished = not request and not self._has_failed()
            if is_finished:
                node_results = await self._stop_workers(0, self._spec.shutdown_timeout)
            elif request:
                node_results = await self._stop_on_request(request)
            else:
                node_results = await self._stop_after_failure()
        finally:
            for task in self._tasks:
                task.cancel()
        with self._reporter.console.suppress_errors("the live status writer"):
            has_hung = bool(self._termination_reason or self._agent_group.unreachable_nodes)
            self._recorder.status_writer.close(
                self._watchdog, self._exit_tracker.first_failure, has_hung, bool(request)
            )
        return self._build_result(node_results, is_finished)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _is_done(self) -> bool:
        if self._spec.wrap:
            return len(self._finished_nodes) == self._spec.nodes
        return self._exit_tracker.all_exited

    def _has_failed(self) -> bool:
        is_ended = (
            self._termination_reason
            or self._is_marked_failed
            or self._context.checkpoint_manager.abort_error
        )
        return bool(self._exit_tracker.any_failed or self._launcher_exit or is_ended)

    def _on_message(self, node: int, rank: int | None, message: Message) -> None:
        kind, rank = message["kind"], rank or 0
        self._recorder.handle_message(node, rank, message)
        if kind.startswith("checkpoint"):
            self._handle_save_message(node, rank, message)
        elif self._spec.wrap and kind in ("joined", "rank-started"):
            with self._reporter.console.suppress_errors("checkpoint tracking"):
                self._context.checkpoint_manager.record_rank_joined(message.get("world_size"))
        elif kind == "exited":
            self._context.checkpoint_manager.record_rank_exit(rank)
        if not self._is_stopping:
            self._track_failures(node, rank, message)
        self._state_changed.set()

    def _handle_save_message(self, node: int, rank: int, message: Message) -> None:
        async def copy_and_reply(copy_file: Callable[[], bool]) -> None:
            await run_in_thread(copy_file)
            self._forward_save_message(node, rank, message)

        with self._reporter.console.suppress_errors("checkpoint tracking"):
            if "question" in message and (
                copy_file := self._context.checkpoint_manager.restart.prepare_copy(message)
            ):
                self._start_task(copy_and_reply(copy_file))
                return
        self._forward_save_message(node, rank, message)

    def _forward_save_message(self, node: int, rank: int, message: Message) -> None:
        answer = None
        with self._reporter.console.suppress_errors("checkpoint tracking"):
            answer = self._context.checkpoint_manager.handle_message(rank, message)
        if "question" in message:
            reply = {"question": message["question"], "pid": message["pid"], "answer": answer}
            self._agent_group.send_to_probes({"kind": "answer", **reply}, node)

    def _track_failures(self, node: int, rank: int, message: Message) -> None:
        kind, exit_tracker = message["kind"], self._exit_tracker
        is_from_rank_process = message.get("pid") == self._recorder.pids.get(rank)
        if kind == "rank-started":
            exit_tracker.record_start(rank)
        elif kind == "next-job":
            self._next_job_signature = message["signature"]
            self._finished_nodes.add(node)
        elif kind == "launcher-exited" and self._spec.wrap and not message["code"]:
            self._finished_nodes.add(node)
        elif kind == "launcher-exited":
            self._launcher_exit = (node, message["code"])
        elif kind == "exited":
            exit_tracker.record_exit(rank, message["code"], message["asked_by"])
        elif kind == "raised":
            exit_tracker.record_exception(rank, message)
            if is_from_rank_process:
                self._start_task(self._mark_failed_after(self._spec.shutdown_timeout))
        elif kind == "exiting" and rank in exit_tracker.exceptions and is_from_rank_process:
            self._start_task(self._mark_failed_after(_TEARDOWN_TIMEOUT_S))
        elif kind == "doomed":
            exit_tracker.record_failure_time(rank)
            self._start_task(self._mark_failed_after(_PEER_ERROR_TIMEOUT_S))

    async def _mark_failed_after(self, delay_s: float) -> None:
        """Bound the wait for a failed rank's exit.

        A rank that raised may hang during shutdown, and one with an NCCL error sleeps first.
        """
        if not self._spec.observe_only:
            await asyncio.sleep(delay_s)
            self._is_marked_failed = True
            self._state_changed.set()

    async def _run_watchdog(self) -> None:
        while self._termination_reason is None:
            with self._reporter.console.suppress_errors("the watchdog"):
                self._termination_reason = await self._watchdog.wait_for_hang()
        if self._termination_reason.is_suspected:
            self._context.stall_history.suspected_locations.add(self._termination_reason.location)
        self._state_changed.set()

    async def _run_maintenance(self) -> None:
        status_written_at = 0.0
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            with self._reporter.console.suppress_errors("checkpoint tracking"):
                self._context.checkpoint_manager.poll()
            with self._reporter.console.suppress_errors("the handling of requests"):
                self._handle_requests(self._context.pop_requests())
            self._monitor_nodes()
            if self._has_failed():
                self._state_changed.set()
            if time.monotonic() - status_written_at >= _LIVE_STATUS_INTERVAL_S:
                status_written_at = time.monotonic()
                self._reporter.writer.send_heartbeat()
                self._recorder.write_live_status(self._watchdog)

    def _monitor_nodes(self) -> None:
        """Fail the attempt only if a node is unreachable and training has also stalled."""
        if self._agent_group.remote_agents:
            self._agent_group.remote_agents.check_pending()
        idle_s = time.monotonic() - self._watchdog.progress.last_progress_at
        self._is_marked_failed |= (
            bool(self._agent_group.unreachable_nodes) and idle_s > DISCONNECTED_STALL_TIMEOUT_S
        )

    def _handle_requests(self, requests: list[str]) -> None:
        if "checkpoint" in requests:
            self._reporter.record("save-requested", possible=self._request_save())
        if "stacks" in requests:
            self._start_task(self._capture_stacks())

    async def _capture_stacks(self) -> None:
        analysis = await self._watchdog.analyze_now()
        self._reporter.record(
            "stacks", text=describe_stall(analysis), file=self._reporter.save_stacks(analysis)
        )

    def _request_save(self) -> bool:
        """Request a checkpoint from the script. Return False if it supports no such request."""
        if self._spec.save_signal:
            signal_number = int(signal.Signals[self._spec.save_signal])
            self._agent_group.send_command(Agent.signal_ranks, signal_number, False)
            return True
        if message := self._context.checkpoint_manager.request_save():
            self._agent_group.send_to_probes(message)
        return message is not None

    async def _wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait for `condition`, but return early on an urgent stop request."""
        return await wait_until(
            lambda: condition() or self._context.signal_handler.is_urgent, timeout_s
        )

    async def _stop_on_request(self, request: StopRequest) -> NodeResults:
        """Give the script time to save a checkpoint, then stop the ranks."""
        checkpoint_manager, notice = self._context.checkpoint_manager, request.notice
        signal_number, timeout_s = request.signal_number, self._spec.shutdown_timeout
        save_timeout_s = timeout_s
        if notice:
            signal_number = signal.SIGTERM
            save_timeout_s = (notice.seconds_left or timeout_s) * _SAVE_FRACTION_OF_NOTICE
            self._reporter.log(f"stopping: {notice.evidence}")
        else:
            self._agent_group.send_command(Agent.discard_standby)
            hint = " (Ctrl-C again to stop at once)" if signal_number == signal.SIGINT else ""
            self._reporter.log(f"stopping on {signal.Signals(signal_number).name}{hint}")
        save_count, save_deadline = (
            checkpoint_manager.completed_save_count,
            time.monotonic() + save_timeout_s,
        )
        may_have_unsaved_steps = self._recorder.has_stepped or self._spec.save_signal
        if signal_number == signal.SIGTERM and may_have_unsaved_steps and self._request_save():
            self._reporter.log("asked the script for a checkpoint")
            await self._wait_until(
                lambda: (
                    checkpoint_manager.completed_save_count > save_count
                    or self._exit_tracker.exit_codes
                ),
                save_timeout_s,
            )
        await self._wait_until(
            lambda: not checkpoint_manager.is_saving, save_deadline - time.monotonic()
        )
        if signal_number == signal.SIGTERM and checkpoint_manager.completed_save_count > save_count:
            timeout_s = min(timeout_s, _GRACE_AFTER_SAVE_S)
        if notice and notice.seconds_left:
            timeout_s = min(timeout_s, notice.seconds_left * (1 - _SAVE_FRACTION_OF_NOTICE) / 2)
        return await self._stop_workers(signal_number, timeout_s)

    async def _stop_after_failure(self) -> NodeResults:
        """Wait for the root cause and for any save in progress, then stop the ranks."""
        checkpoint_manager, detected_at = self._context.checkpoint_manager, time.monotonic()
        checkpoint_manager.mark_fault()
        if checkpoint_manager.abort_error:
            return await self._stop_workers(signal.SIGKILL, 0)
        # Sampling makes the ranks that have raised, but not exited, report their exception.
        samples = await self._agent_group.sample()
        self._watchdog.progress.update(samples, detected_at)
        exit_tracker, catalogue = self._exit_tracker, self._context.catalogue
        _, first_failed_at = exit_tracker.first_failure or (0, detected_at)
        self._termination_reason = self._termination_reason or self._watchdog.explain_timeout(
            first_failed_at
        )
        if self._termination_reason is None:
            await self._wait_until(
                lambda: not exit_tracker.has_only_secondary_failures(catalogue),
                _ROOT_CAUSE_TIMEOUT_S,
            )
        await self._wait_until(
            lambda: not checkpoint_manager.is_saving, self._spec.shutdown_timeout
        )
        if self._spec.observe_only and self._spec.wrap:  # its launcher stops the other ranks
            await self._wait_until(
                lambda: (
                    self._recorder.pids.keys() <= exit_tracker.exit_codes.keys()
                    or self._context.signal_handler.request
                ),
                math.inf,
            )
        grace_s = self._spec.shutdown_timeout if self._spec.observe_only else _RESTART_GRACE_S
        return await self._stop_workers(signal.SIGTERM, min(grace_s, self._spec.shutdown_timeout))

    async def _stop_workers(self, signal_number: int, grace_s: float) -> NodeResults:
        """Send `signal_number`, then SIGKILL after `grace_s` and any save in progress."""
        self._is_stopping = True
        is_graceful = grace_s >= self._spec.shutdown_timeout
        stop_task = asyncio.ensure_future(
            self._agent_group.stop_workers(int(signal_number), wait_for_exiting=is_graceful)
        )
        await self._wait_until(stop_task.done, grace_s)
        await self._wait_until(
            lambda: stop_task.done() or not self._context.checkpoint_manager.is_saving,
            self._spec.shutdown_timeout,
        )
        if not stop_task.done():
            self._agent_group.send_command(Agent.kill_workers)
        return await stop_task

    def _build_result(self, node_results: NodeResults, is_finished: bool) -> AttemptResult:
        exit_tracker = self._exit_tracker
        ranks = [
            (node, rank_result)
            for node, node_result in sorted(node_results.items())
            for rank_result in node_result.ranks
        ]
        for _, rank_result in ranks:
            self._context.checkpoint_manager.restart.record_steps(
                rank_result.rank, rank_result.step_count
            )
            if is_finished and rank_result.exit_code:  # the wait status is authoritative
                exit_tracker.record_exit(rank_result.rank, rank_result.exit_code)
        step_count = max((rank_result.step_count for _, rank_result in ranks), default=0)
        first_failed_rank, _ = exit_tracker.first_failure or (0, 0)
        launcher_node, launcher_exit_code = self._launcher_exit or (0, None)
        launcher_node_result = node_results.get(launcher_node)
        evidence = AttemptEvidence(
            ranks=tuple(
                exit_tracker.get_rank_exit(
                    rank_result.rank,
                    self._agent_group.get_host(node),
                    rank_result.log_tail.encode(),
                )
                for node, rank_result in ranks
            ),
            torchrun_log=launcher_node_result.launcher_log.encode()
            if launcher_node_result
            else b"",
            torchrun_exit_code=launcher_exit_code,
            is_wrapped=self._spec.wrap,
            termination_reason=self._termination_reason,
            # Prefer a node with an OOM kill, then the node of the rank that failed first.
            memory=max(
                (
                    node_result.memory_use
                    for node_result in node_results.values()
                    if node_result.memory_use
                ),
                key=lambda memory_use: (
                    memory_use.oom_kills or 0,
                    first_failed_rank in memory_use.peak_bytes,
                ),
                default=None,
            ),
            has_trained=step_count > 0 or self._watchdog.progress.has_trained,
        )
        succeeded = (
            is_finished and not exit_tracker.any_failed and not exit_tracker.interrupt_signal
        )
        return AttemptResult(
            evidence=evidence,
            succeeded=succeeded,
            interrupt_signal=exit_tracker.interrupt_signal,
            lost_nodes=sorted(set(range(self._spec.nodes)) - set(node_results)),
            step_count=step_count,
            lost_step_count=0
            if succeeded
            else max(step_count - self._recorder.saved_step_count, 0),
            unkillable_ranks=[
                rank_result.rank for _, rank_result in ranks if not rank_result.has_exited
            ],
            next_job_signature=self._next_job_signature,
            exception_stacks=exit_tracker.exception_stacks,
        )
