"""Supervises one execution of a wrapped command on this node, and assigns its processes to jobs.

Each Python process of the command connects at start-up. It joins a job once it is likely to train,
and is registered as a rank once its global rank is known. A process of a later job is blocked until
the leader starts that job's attempt.
"""

import time
from collections.abc import Callable
from functools import partial

from launchpad.host.processes import list_descendants, read_stat
from launchpad.host.slurm_step import get_srun_step_id
from launchpad.probe.wire import Message
from launchpad.serialization import decode_record, encode_record
from launchpad.supervisor.agent.launchers.wrapped.command_process import (
    CommandProcess,
    build_command_env,
)
from launchpad.supervisor.agent.launchers.wrapped.exit_tracker import ExitTracker
from launchpad.supervisor.agent.launchers.wrapped.job_matching import read_context
from launchpad.supervisor.agent.launchers.wrapped.python_process import (
    PythonProcess,
    RankIdentity,
    get_identity_from_env,
    infer_global_rank,
)
from launchpad.supervisor.agent.launchers.wrapped.unprobed_scanner import UnprobedProcessScanner
from launchpad.supervisor.agent.launchers.wrapped.worker_group import (
    JoinedProcess,
    WrappedWorkerGroup,
)
from launchpad.supervisor.agent.probe_server import ProbeServer
from launchpad.supervisor.agent.rank import Connection, ProbeClient
from launchpad.supervisor.agent.worker_group import AttemptPlan, Entrypoint, WorkerSpec
from launchpad.supervisor.runtime.child_processes import Reaper, wait_until
from launchpad.supervisor.runtime.console import Console

_PRUNE_THRESHOLD = 4096
_MAX_IGNORED_SHAPES = 64
_BUSY_CPU_S = 0.5
_BUSY_IO_BYTES = 1024 * 1024


class CommandSupervisor:
    def __init__(
        self, worker_spec: WorkerSpec, plan: AttemptPlan, console: Console, reaper: Reaper
    ) -> None:
        self._console, self._reaper, self._restart_count = (
            console,
            reaper,
            worker_spec.attempt_number,
        )
        self._processes: dict[int, PythonProcess] = {}
        self._unranked_processes: list[JoinedProcess] = []
        self._launcher_pids: set[int] = set()  # the parents of ranks
        self._deferred_requests: list[Callable[[], None]] = []  # retried in the next job's attempt
        self._job_signatures: set[int] = set()  # of the latest job that had a rank
        self._next_job_signature: int | None = None
        self._is_closed = False
        self._prune_threshold = _PRUNE_THRESHOLD
        self._last_messages: dict[str, Message] = {}  # by kind, in this attempt
        self._exit_tracker = ExitTracker()
        self._probe_server = ProbeServer(self._on_hello)
        self._env = build_command_env(worker_spec, self._probe_server.address) | plan.env
        self._command = CommandProcess(worker_spec, self._env, console, reaper)
        self._unprobed_scanner = UnprobedProcessScanner(
            self._command, self._env, self._exit_tracker, self._warn
        )
        self._watch_exit(self._command.pid)

    def create_worker_group(self, worker_spec: WorkerSpec) -> WrappedWorkerGroup:
        self._worker_group = WrappedWorkerGroup(
            worker_spec,
            self._command,
            self._unranked_processes,
            self._exit_tracker,
            self._console,
            self._reaper,
        )
        self._worker_group.on_attempt_start = self._retry_deferred_requests
        self._worker_group.on_poll = self._poll_unwatched_jobs
        self._worker_group.on_stop = self._report_starting_jobs
        self._worker_group.may_start_job = self._has_possible_launcher
        self._last_messages.clear()
        self._command.output.tail.clear()
        return self._worker_group

    async def resume_command(self) -> int | None:
        """Let the command continue after a failed job. Return its next job's signature, if any."""
        command, spec = self._command, self._worker_group.launch_config.spec
        for joined in self._worker_group.rank_processes:
            self._exit_tracker.mark_diagnosed(joined.process.list_ancestors())

        def measure_activity() -> tuple[float, int, int]:
            return command.read_cpu_s(), command.count_io_bytes(), command.output.total_bytes

        last_activity, active_at = measure_activity(), time.monotonic()

        def should_stop_waiting() -> bool:
            nonlocal last_activity, active_at
            self._reaper.reap()
            self._poll_unwatched_jobs()
            activity, has_jobs = measure_activity(), bool(self._exit_tracker.list_running_jobs())
            cpu_s, io_bytes, output_bytes = (
                abs(current - previous)
                for current, previous in zip(activity, last_activity, strict=True)
            )
            has_spawner = bool(self._list_joined_pids())
            is_busy = cpu_s > _BUSY_CPU_S or io_bytes > _BUSY_IO_BYTES or output_bytes
            if is_busy or has_jobs or not has_spawner:
                last_activity, active_at = activity, time.monotonic()
            # A script may block forever on a message from the ranks that it spawned.
            is_idle_timeout = (
                time.monotonic() - active_at > spec.idle_timeout and not spec.observe_only
            )
            has_ended = command.exit_code is not None and not (has_jobs or has_spawner)
            return bool(self._deferred_requests) or has_ended or is_idle_timeout

        command.resume()
        await wait_until(should_stop_waiting)
        command.output.read_pending()
        return self._next_job_signature

    def _has_possible_launcher(self) -> bool:
        """Return whether a Python process that no rank has started is running."""
        processes = filter(None, map(self._processes.get, self._command.list_pids()))
        return any(
            "LOCAL_RANK" not in process.env and not (process.parent and process.parent.has_joined)
            for process in processes
        )

    def _list_joined_pids(self) -> list[int]:
        processes = filter(None, map(self._processes.get, self._command.list_pids()))
        return [process.pid for process in processes if process.has_joined]

    async def close(self, kill: bool) -> None:
        self._probe_server.close()
        if kill:
            await self._command.terminate(
                kill_pids={*self._list_joined_pids(), *self._launcher_pids}
            )
        self._command.close()
        self._exit_tracker.close()
        for joined in self._unranked_processes:
            joined.probe.close()
        self._worker_group.is_closing, self._is_closed = True, True
        self._retry_deferred_requests()

    def _watch_exit(self, pid: int) -> None:
        """Record the exit code of `pid`, which is our child or may be reparented to us."""
        self._reaper.watch(pid, partial(self._on_exit, pid))

    def _on_exit(self, pid: int, code: int) -> None:
        self._reaper.unwatch(pid)
        if pid == self._command.pid:
            self._command.record_exit(code)
        self._exit_tracker.record_exit_code(pid, code)
        self._worker_group.record_exit(pid, code)

    def _retry_deferred_requests(self) -> None:
        requests, self._deferred_requests = self._deferred_requests, []
        self._next_job_signature = None
        for retry in requests:
            retry()

    def _defer_until_next_job(self, process: PythonProcess, retry: Callable[[], None]) -> None:
        self._deferred_requests.append(retry)
        if self._next_job_signature is None:
            self._next_job_signature = process.signature
            if not self._worker_group.is_closing:
                self._worker_group.listener.on_exit()
                self._worker_group.listener.on_node_event(
                    {"kind": "next-job", "signature": process.signature}
                )

    def _on_hello(self, connection: Connection, hello: Message) -> None:
        kind, pid = hello["kind"], connection.pid
        if kind == "probe":
            self._on_probe(connection, hello)
            return
        if kind == "child" and not self._worker_group.is_closing:
            self._worker_group.child_requests.receive(connection, hello)
            return
        if kind == "process":
            self._on_process(connection, hello)
            return
        if kind == "reaped":
            self._on_exit(hello["child"], hello["code"])
        elif kind == "note" and pid in self._processes:
            self._processes[pid].defer_message(hello["message"])
        elif kind == "process-exit":
            self._exit_tracker.record_exit_report(pid, hello["code"], connection.pop_descriptors())
        elif kind == "optimizer-created":
            self._exit_tracker.mark_job(pid)
        connection.send({})
        connection.close()

    def _on_process(self, connection: Connection, hello: Message) -> None:
        self._prune_exited_processes()
        pid, parent = connection.pid, self._processes.get(hello["parent"])
        process = self._processes[pid] = PythonProcess.from_hello(pid, parent, hello)
        if not process.is_spawned:
            process.context = read_context(process, self._env)
        is_tracked = bool(process.program) and not self._is_started_by_rank(pid)
        if is_tracked:
            self._exit_tracker.poll()  # record a failed process's exit before its retry starts
            self._exit_tracker.add(process, process).is_diagnosed = pid == self._command.pid
        self._assign_role(connection, process, is_tracked)

    def _is_started_by_rank(self, pid: int) -> bool:
        return any(
            pid in list_descendants(rank_pid)
            for rank_pid in self._worker_group.get_running_rank_pids()
        )

    def _prune_exited_processes(self) -> None:
        if len(self._processes) > self._prune_threshold:
            self._processes = {
                pid: process for pid, process in self._processes.items() if read_stat(pid)
            }
            self._prune_threshold = 2 * len(self._processes) + _PRUNE_THRESHOLD

    def _assign_role(
        self, connection: Connection, process: PythonProcess, is_tracked: bool
    ) -> None:
        worker_group, parent = self._worker_group, process.parent
        launch_config = worker_group.launch_config
        if self._is_closed:
            connection.close()
            return
        identity = get_identity_from_env(process)
        # The next job's script needs its checkpoint before it can be identified as a rank.
        is_expected = worker_group.wrap_config.expects_more_jobs and process.program and not parent
        is_retry = worker_group.is_closing and process.signature in self._job_signatures
        is_next = worker_group.is_finished and (is_expected or is_retry)
        if (
            not (identity or is_next)
            and process.signature in worker_group.wrap_config.other_signatures
        ):
            is_idle = (
                not worker_group.ranks
                and worker_group.match_first_process(process, RankIdentity()) == "next"
            )
            is_next = worker_group.is_finished or is_idle
        if is_next and not identity:
            retry = partial(self._assign_role, connection, process, is_tracked)
            self._defer_until_next_job(process, retry)
            return
        is_spawned = process.is_spawned and any(
            joined.process is parent for joined in self._unranked_processes
        )
        is_root = process.pid == self._command.pid
        connection.send(
            {
                "seat": identity
                and {
                    "rank": identity.rank,
                    "world_size": identity.world_size,
                    "meeting": identity.rendezvous_id,
                },
                "joins": (is_spawned and not worker_group.is_finished)
                or worker_group.is_entrypoint(process, is_root),
                "reports_exit": is_tracked,
                "rank": 0,
                "group": self._command.pid,
                "cwd": str(launch_config.spec.cwd),
                "observe_only": launch_config.spec.observe_only,
                "is_slurm_task": launch_config.filters_scheduler_signals
                and bool(get_srun_step_id(launch_config.env)),
            }
        )
        connection.close()

    def _on_probe(self, connection: Connection, hello: Message) -> None:
        stack_dump_fd, signal_fd, *parent_death_pipes = connection.pop_descriptors()
        for pipe in parent_death_pipes:
            self._command.add_parent_death_pipe(hello["group"], pipe)
        probe = ProbeClient(connection, stack_dump_fd, signal_fd)
        spawner = self._processes.get(hello["spawner"])
        process = self._processes.get(probe.pid)
        if process is None and spawner:
            process = spawner.fork(probe.pid)
        if process is None:
            probe.close()
            return
        self._processes[probe.pid] = process
        spawner = spawner or (process.parent if process.is_spawned else None)
        self._join(
            JoinedProcess(probe, process, spawner or process),
            decode_record(RankIdentity, hello["claim"]),
        )

    def _admit(
        self, joined: JoinedProcess, identity: RankIdentity, retry: Callable[[], None]
    ) -> bool | None:
        """Return whether `joined` is part of the current job, or None if `retry` was deferred."""
        worker_group, is_single_process = (
            self._worker_group,
            identity.is_rank and identity.rank is None,
        )
        global_rank = (
            worker_group.worker_spec.placement.group_rank
            if is_single_process
            else infer_global_rank(joined.process, identity)
        )
        is_spawned_helper = not identity.is_rank and joined.origin is not joined.process
        job_match = worker_group.match_process(joined, global_rank, identity)
        if self._is_closed:
            return False
        if job_match == "next":
            self._defer_until_next_job(joined.origin, retry)
            return None
        if job_match == "here" or is_spawned_helper:
            joined.global_rank = global_rank
            return True
        # A helper process of a rank, such as a checkpoint writer, is not a job.
        if not self._is_started_by_rank(joined.probe.pid):
            joined.process.has_joined = True
            self._exit_tracker.add_rank(joined.process, joined.origin)
            self._report_concurrent_job(joined.origin)
        return False

    def _join(self, joined: JoinedProcess, identity: RankIdentity) -> None:
        connection = joined.probe.connection
        is_admitted = self._admit(joined, identity, partial(self._join, joined, identity))
        if is_admitted is False or (is_admitted and not connection.is_open):
            connection.send({"kind": "leave"})
            joined.probe.close()
        elif is_admitted:
            self._unranked_processes.append(joined)
            connection.on_message = partial(self._on_unranked_message, joined)
            connection.on_close = partial(self._on_unranked_disconnect, joined)
            message = self._worker_group.build_go_message(joined, self._restart_count)
            joined.process.has_joined = True
            self._worker_group.listener.on_node_event({"kind": "joined"})
            connection.send(message)

    def _on_unranked_message(self, joined: JoinedProcess, message: Message) -> None:
        kind = message["kind"]
        if kind == "seat":
            self._handle_rank_request(
                joined, decode_record(RankIdentity, message["claim"]), message["question"]
            )
        elif kind.startswith("checkpoint") and self._worker_group.is_closing:
            if "question" in message:
                _send_answer(joined, message["question"], {})
        elif kind.startswith("checkpoint"):
            if kind == "checkpoint-call":
                joined.record_call(message["ordinal"], message["ranks_per_node"])
            elif kind == "checkpoint-call-end":
                joined.call_ordinal = None
            self._worker_group.listener.on_message(
                joined.global_rank, message | {"pid": joined.probe.pid}
            )

    def _on_unranked_disconnect(self, joined: JoinedProcess) -> None:
        self._unranked_processes.remove(joined)
        joined.probe.close()

    def _handle_rank_request(
        self, joined: JoinedProcess, identity: RankIdentity, request_id: int
    ) -> None:
        is_admitted = self._admit(
            joined, identity, partial(self._handle_rank_request, joined, identity, request_id)
        )
        if is_admitted is False:
            _send_answer(joined, request_id, None)
        if not is_admitted or joined not in self._unranked_processes:
            return
        worker_group, process, origin = self._worker_group, joined.process, joined.origin
        self._unranked_processes.remove(joined)
        self._launcher_pids |= {process.parent.pid} if process.parent else set()
        self._watch_exit(process.pid)
        worker_group.register_rank(joined, identity, request_id)
        self._report_entrypoint()
        for message in origin.deferred_messages:
            worker_group.listener.on_message(joined.global_rank, message | {"pid": process.pid})

    def _report_entrypoint(self) -> None:
        worker_group = self._worker_group
        if not worker_group.rank_processes:
            return
        # Lightning's first rank may be registered after its children, which have more arguments.
        first_origin = worker_group.rank_processes[0].origin
        origin = (
            first_origin.parent
            if first_origin.parent and first_origin.parent.has_joined
            else first_origin
        )
        origins = {origin, *(joined.origin for joined in worker_group.rank_processes)}
        signatures = {process.signature for process in origins}
        same_script = (
            process for process in self._processes.values() if process.name == first_origin.name
        )
        shapes = {
            process.argument_shape
            for process in same_script
            if not process.has_joined and not read_stat(process.pid)
        }
        entrypoint = Entrypoint(
            program=first_origin.name,
            ignored_shapes=tuple(
                sorted(shapes - {first_origin.argument_shape})[:_MAX_IGNORED_SHAPES]
            ),
            signatures=tuple(
                sorted(signatures | {process.stable_signature for process in origins})
            ),
            concurrent_signatures=tuple(sorted(worker_group.concurrent_signatures - signatures)),
        )
        self._job_signatures = signatures
        self._send_if_changed({"kind": "job", "entry": encode_record(entrypoint)})

    def _report_concurrent_job(self, origin: PythonProcess) -> None:
        self._worker_group.concurrent_signatures.add(origin.signature)
        self._worker_group.listener.on_node_event({"kind": "other-job", "program": origin.program})
        self._report_entrypoint()

    def _report_starting_jobs(self) -> None:
        """Report concurrent jobs that have no rank yet, because a rerun must not kill them."""
        self._exit_tracker.poll()
        if not self._worker_group.rank_processes:
            return
        for process in self._exit_tracker.list_running_jobs():
            if process.signature not in self._job_signatures and process.program:
                self._report_concurrent_job(process)

    def _poll_unwatched_jobs(self) -> None:
        self._unprobed_scanner.scan(self._processes, self._worker_group.get_rank_pids())
        self._exit_tracker.poll()
        failures = self._exit_tracker.list_failures()
        unverified = self._exit_tracker.list_unverified()
        self._send_if_changed(
            {"kind": "unwatched-results", "failures": failures, "unverified": unverified}
        )

    def _send_if_changed(self, message: Message) -> None:
        if self._last_messages.get(message["kind"]) != message:
            self._last_messages[message["kind"]] = message
            self._worker_group.listener.on_node_event(message)

    def _warn(self, text: str) -> None:
        self._worker_group.listener.on_node_event(
            {"kind": "warning", "topic": "wrap", "ranks": [], "text": text}
        )


def _send_answer(joined: JoinedProcess, request_id: int, answer: Message | None) -> None:
    joined.probe.connection.send({"kind": "answer", "question": request_id, "answer": answer})
