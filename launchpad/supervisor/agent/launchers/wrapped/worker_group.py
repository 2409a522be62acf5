"""The worker group of `launchpad wrap`: the ranks of one job, registered as they connect."""

import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from launchpad.checkpoints.resume import checkpoint_resume
from launchpad.host.memory import read_text
from launchpad.probe.wire import Message
from launchpad.supervisor.agent.launchers.wrapped.command_process import CommandProcess
from launchpad.supervisor.agent.launchers.wrapped.exit_tracker import ExitTracker
from launchpad.supervisor.agent.launchers.wrapped.job_matching import JobMatch, match_job
from launchpad.supervisor.agent.launchers.wrapped.python_process import (
    PythonProcess,
    RankIdentity,
    infer_global_rank,
    infer_local_rank,
)
from launchpad.supervisor.agent.launchers.wrapped.rank import WrappedRank
from launchpad.supervisor.agent.rank import ProbeClient
from launchpad.supervisor.agent.rank_output import RankOutput
from launchpad.supervisor.agent.worker_group import AttemptPlan, WorkerGroup, WorkerSpec, WrapConfig
from launchpad.supervisor.runtime.child_processes import Reaper, wait_until
from launchpad.supervisor.runtime.console import Console

_PYTHON_START_TIMEOUT_S = 1.0


@dataclass(eq=False)
class JoinedProcess:
    """A process whose probe has joined a job, or has requested to."""

    probe: ProbeClient
    process: PythonProcess
    origin: PythonProcess  # the process that started the script: `process` or its spawner
    global_rank: int = 0
    call_ordinal: int | None = None  # which call of the trainer's `fit` is running

    def record_call(self, ordinal: int, ranks_per_node: int) -> None:
        """Record a `fit` call, and correct `global_rank`, which was a guess at start-up."""
        self.call_ordinal = ordinal
        self.global_rank = infer_global_rank(
            self.process, RankIdentity(ranks_per_node=ranks_per_node)
        )


class WrappedWorkerGroup(WorkerGroup):
    ranks: dict[int, WrappedRank]

    def __init__(
        self,
        worker_spec: WorkerSpec,
        command: CommandProcess,
        unranked_processes: list[JoinedProcess],
        exit_tracker: ExitTracker,
        console: Console,
        reaper: Reaper,
    ) -> None:
        """`unranked_processes` have joined but are not ranks yet. They may outlive a job."""
        super().__init__(worker_spec)
        self.world_size = 0
        self.on_attempt_start: Callable[[], None] = lambda: None
        self.on_poll: Callable[[], None] = lambda: None
        self.on_stop: Callable[[], None] = lambda: None
        self.may_start_job: Callable[[], bool] = lambda: True
        self._is_in_background = False  # the command exited before its job did
        self.rank_processes: list[JoinedProcess] = []  # registered as ranks
        self.concurrent_signatures: set[int] = set()
        self._command, self._exit_tracker = command, exit_tracker
        self._unranked_processes = unranked_processes
        self._console, self._reaper = console, reaper
        self._rendezvous_id: str | None = None
        self._busy_at = time.monotonic()

    def start_attempt(self, plan: AttemptPlan, *, discard_imports: bool) -> None:
        assert plan.wrap_config is not None
        self.plan: AttemptPlan = plan
        self.wrap_config: WrapConfig = plan.wrap_config
        self.on_attempt_start()

    @property
    def launcher_log(self) -> bytes:
        self._command.output.read_pending()
        return bytes(self._command.output.tail)

    @property
    def launcher_exit_code(self) -> int | None:
        """The command's exit code, but only once the jobs that it left in the background end."""
        self.on_poll()
        code, rank_codes = self._command.exit_code, [rank.poll() for rank in self.ranks.values()]
        if any(rank_codes):
            self._command.suspend(self.get_rank_pids())
            return None  # report the rank's failure, which is more specific
        self._is_in_background |= code is not None and not self.is_finished
        # A command that exits with the code of a concurrent job must not end the watched one.
        waits_for_ranks = (
            not code or self.concurrent_signatures or self._exit_tracker.list_failures()
        )
        if (
            code is None
            or (waits_for_ranks and None in rank_codes)
            or self._exit_tracker.list_running_jobs()
        ):
            self._busy_at = time.monotonic()
            return None
        # Wait only for a possible next job. Other processes, such as an upload, keep running.
        may_continue = self._is_in_background or self.may_start_job()
        timeout_s = (
            self.launch_config.spec.shutdown_timeout if may_continue else _PYTHON_START_TIMEOUT_S
        )
        has_timed_out = time.monotonic() - self._busy_at > timeout_s
        return (
            code
            if code or (rank_codes and has_timed_out) or not self._command.list_pids()
            else None
        )

    @property
    def is_finished(self) -> bool:
        return self.is_closing or (bool(self.ranks) and not self.get_running_rank_pids())

    def get_rank_pids(self) -> set[int]:
        return {rank.pid for rank in self.ranks.values()}

    def get_running_rank_pids(self) -> set[int]:
        return {rank.pid for rank in self.ranks.values() if rank.is_running}

    def iter_probes(self) -> Iterator[ProbeClient]:
        yield from super().iter_probes()
        yield from (joined.probe for joined in self._unranked_processes)

    def match_first_process(self, origin: PythonProcess, identity: RankIdentity) -> JobMatch:
        """Decide whether `origin` may start this attempt's job, which has no rank yet."""
        joined_processes = [joined.process for joined in self._unranked_processes]
        if origin in joined_processes or origin.parent in joined_processes:
            return "here"
        entrypoint = self.wrap_config.entrypoint
        job_match = match_job(
            self.wrap_config, origin, self.plan.env.get(checkpoint_resume.CHECKPOINT_VARIABLE)
        )
        signatures = entrypoint.signatures if entrypoint else ()
        has_started = any(process.signature in signatures for process in joined_processes)
        may_be_peer = job_match == "here" and (identity.world_size or 1) > 1
        if has_started and origin.signature not in signatures and not may_be_peer:
            return "elsewhere"
        return job_match

    def match_process(
        self, joined: JoinedProcess, global_rank: int, identity: RankIdentity
    ) -> JobMatch:
        """Decide whether `joined` belongs to this job, the next job or a concurrent job."""
        if self.is_closing or any(rank.poll() for rank in self.ranks.values()):
            return "next"
        if not self.ranks:
            return self.match_first_process(joined.origin, identity)
        if joined.probe.pid in self.get_running_rank_pids():
            return "here"
        existing_rank = self.ranks.get(global_rank)
        is_same_job = identity.world_size in (None, self.world_size) and (
            identity.rendezvous_id == self._rendezvous_id
            or None in (identity.rendezvous_id, self._rendezvous_id)
        )
        if self.is_finished:  # the first ranks may have exited before the last one started
            return "here" if is_same_job and identity.world_size and not existing_rank else "next"
        # Lightning's first rank restarts the other ranks for each run of a Hydra sweep.
        return (
            "here"
            if is_same_job and not (existing_rank and existing_rank.is_running)
            else "elsewhere"
        )

    def is_entrypoint(self, process: PythonProcess, is_root: bool) -> bool:
        """Return whether `process` needs the checkpoint now, before it is known to be a rank."""
        entrypoint, edit = self.wrap_config.entrypoint, self.wrap_config.argument_edit
        if self.ranks or self.is_closing or (process.parent and process.parent.has_joined):
            return False
        if entrypoint:
            is_script = (
                process.name == entrypoint.program
                and process.argument_shape not in entrypoint.ignored_shapes
            )
            return is_script and self.match_first_process(process, RankIdentity()) == "here"
        if not (edit and edit.template and process.program.endswith(".py")):
            return False
        option = edit.template[0].partition("=")[0]
        return is_root or (option.startswith("-") and option in read_text(process.program))

    def build_go_message(self, joined: JoinedProcess, restart_count: int) -> Message:
        process, origin = joined.process, joined.origin
        if "TORCHELASTIC_RUN_ID" in process.env:  # torchrun has set its own restart count
            restart_count += process.get_env_int("TORCHELASTIC_RESTART_COUNT") or 0
        message: Message = {
            "kind": "go",
            "rank": joined.global_rank,
            "env": self.plan.env | {"TORCHELASTIC_RESTART_COUNT": str(restart_count)},
            "settings": self.get_settings(joined),
        }
        parent, edit = process.parent, self.wrap_config.argument_edit
        has_inherited = origin is not process or (
            parent is not None and parent.has_joined and parent.name == process.name
        )
        if edit and not has_inherited:
            message["args"] = edit.apply(process.args)
            interpreter = process.command[: len(process.command) - len(process.args)]
            message["command"] = [*interpreter, *message["args"]]
        return message

    def get_settings(self, joined: JoinedProcess) -> Message:
        spawners = (
            other
            for other in self._unranked_processes
            if other.process is joined.origin and other is not joined
        )
        return self.plan.settings | {
            "call": next((spawner.call_ordinal for spawner in spawners), None)
        }

    def register_rank(self, joined: JoinedProcess, identity: RankIdentity, request_id: int) -> None:
        global_rank, pid = joined.global_rank, joined.probe.pid
        self.world_size = (
            identity.world_size or self.world_size or self.worker_spec.placement.node_count
        )
        self._rendezvous_id = self._rendezvous_id or identity.rendezvous_id
        answer: Message = {"rank": global_rank, "settings": self.get_settings(joined)}
        reply = {"kind": "answer", "question": request_id, "answer": answer}
        self.rank_processes.append(joined)
        tracked = self._exit_tracker.add_rank(joined.process, joined.origin)
        tracked.is_diagnosed = True
        poll_exit_code = partial(self._exit_tracker.poll_process, tracked)
        existing_rank = self.ranks.get(global_rank)
        if existing_rank and existing_rank.pid == pid:  # the rank has called exec
            existing_rank.poll_exit_code = poll_exit_code
            answer["streams"] = [None, None]
            self.attach_probe(existing_rank, joined.probe)
            joined.probe.connection.send(reply)
            return
        if existing_rank:
            self.listener.on_exit()
            existing_rank.read_pending()
            existing_rank.close()
        local_rank = infer_local_rank(
            joined.process, global_rank, self.world_size, self.worker_spec.placement.node_count
        )
        output = RankOutput(self.launch_config.spec, self._console, global_rank, local_rank)
        has_reporting_parent = joined.process.parent is not None
        rank = WrappedRank(
            global_rank,
            local_rank,
            pid,
            output,
            self._command.output,
            self.get_rank_pids,
            has_reporting_parent,
            poll_exit_code,
        )
        self.ranks[global_rank] = rank
        answer["streams"] = rank.streams
        self._command.output.read_pending()  # keep the rank's earlier output in order
        self.attach_probe(rank, joined.probe)
        self.listener.on_rank_started(rank)
        output.pass_writers(lambda fds: joined.probe.connection.send(reply, fds))

    def record_exit(self, pid: int, code: int) -> None:
        for rank in self.ranks.values():
            if rank.pid == pid and rank.exit_code is None:
                rank.exit_code = code
                self.listener.on_exit()

    def send_signal(self, signal_number: int) -> None:
        self._command.suspend(self.get_rank_pids())
        self.on_stop()
        self.was_killed |= signal_number == signal.SIGKILL
        for rank in self.ranks.values():
            rank.send_signal(signal_number)

    async def close(self, exit_timeout_s: float, kill_timeout_s: float) -> list[int]:
        """Close the ranks. The command remains for its next job or `CommandSupervisor.close`."""

        def have_all_exited() -> bool:
            self._reaper.reap()
            return all(rank.has_tree_exited for rank in self.ranks.values())

        self.is_closing = True
        if not await wait_until(have_all_exited, exit_timeout_s):
            for rank in self.ranks.values():
                rank.send_signal(signal.SIGKILL)
            await wait_until(have_all_exited, kill_timeout_s)
        for rank in self.ranks.values():
            rank.read_pending()
            rank.close()
        return [rank.global_rank for rank in self.ranks.values() if not rank.has_tree_exited]
