"""The worker group, which is one node's ranks in one attempt, and the records that define it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from launchpad.checkpoints.resume.argument_edit import ArgumentEdit
from launchpad.code_snapshot.store import CodeVersion
from launchpad.probe.wire import Message
from launchpad.serialization import Key, decode_record
from launchpad.supervisor.agent.child_requests import ChildRequests
from launchpad.supervisor.agent.launch_config import LaunchConfig, Placement
from launchpad.supervisor.agent.rank import ProbeClient, Rank


@dataclass(frozen=True)
class Entrypoint:
    """The script that started a wrapped command's job, and so receives the checkpoint."""

    program: Annotated[str, Key("program")]
    # The `argument_shape` of each invocation of the script that was not this job.
    ignored_shapes: Annotated[tuple[int, ...], Key("passed")] = ()
    # The signatures of the job's ranks; empty in a run that was recorded without them.
    signatures: Annotated[tuple[int, ...], Key("signatures")] = ()
    # The signatures of the jobs that ran at the same time.
    concurrent_signatures: Annotated[tuple[int, ...], Key("concurrent_signatures")] = ()

    @classmethod
    def from_json(cls, fields: Message) -> Entrypoint:
        return decode_record(cls, fields)


@dataclass(frozen=True)
class WrapConfig:
    """The part of an attempt plan that applies only to a wrapped command."""

    continues_command: bool  # the command is still running, and this is its next job
    expects_more_jobs: bool  # an earlier run of the command started later jobs
    entrypoint: Entrypoint | None
    argument_edit: ArgumentEdit | None
    other_signatures: tuple[int, ...] = ()  # of the command's other known jobs
    requires_match: bool = False  # arguments that differ from `entrypoint` mean another job


@dataclass(frozen=True)
class AttemptPlan:
    """The arguments, environment and probe settings that the leader chose for an attempt."""

    argument_edit: ArgumentEdit | None = None  # each node applies it to its own arguments
    env: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    wrap_config: WrapConfig | None = None
    code_version: CodeVersion = field(default_factory=CodeVersion)

    def apply_argument_edit(self, local_args: tuple[str, ...]) -> tuple[str, ...]:
        return self.argument_edit.apply(local_args) if self.argument_edit else local_args


@dataclass(frozen=True)
class WorkerSpec:
    """What is fixed when a worker group is spawned. A standby is used only if it is equal."""

    launch_config: LaunchConfig
    attempt_number: int
    placement: Placement
    store_port: int


@dataclass
class WorkerGroupListener:
    on_rank_started: Callable[[Rank], None] = lambda rank: None
    on_message: Callable[[int, Message], None] = lambda global_rank, message: None
    on_disconnect: Callable[[Rank], None] = lambda rank: None  # the rank may have exited
    on_exit: Callable[[], None] = lambda: None  # a process is known to have exited
    on_node_event: Callable[[Message], None] = lambda message: None


class WorkerGroup(ABC):
    """One node's ranks in one attempt. Each launcher has a subclass."""

    def __init__(self, worker_spec: WorkerSpec) -> None:
        self.worker_spec = worker_spec
        self.launch_config, self.attempt_number = (
            worker_spec.launch_config,
            worker_spec.attempt_number,
        )
        self.ranks: Mapping[int, Rank] = {}
        self.listener = WorkerGroupListener()
        self.child_requests = ChildRequests(lambda *args: self.listener.on_message(*args))
        self.world_size = worker_spec.placement.world_size
        self.was_killed = self.is_closing = False

    @property
    @abstractmethod
    def launcher_log(self) -> bytes: ...

    @property
    @abstractmethod
    def launcher_exit_code(self) -> int | None: ...

    @abstractmethod
    def start_attempt(self, plan: AttemptPlan, *, discard_imports: bool) -> None:
        """Let the ranks run `plan`. With `discard_imports`, they drop their preloaded modules."""

    @abstractmethod
    def send_signal(self, signal_number: int) -> None: ...

    @abstractmethod
    async def close(self, exit_timeout_s: float, kill_timeout_s: float) -> list[int]:
        """Kill what remains after `exit_timeout_s`. Return the ranks that survive SIGKILL."""

    def iter_probes(self) -> Iterator[ProbeClient]:
        return (probe for rank in self.ranks.values() for probe in rank.probes)

    def attach_probe(self, rank: Rank, probe: ProbeClient) -> None:
        def on_message(message: Message) -> None:
            message["pid"] = probe.pid
            probe.record_message(message)
            rank.record_message(message)
            self.listener.on_message(rank.global_rank, message)

        def on_close() -> None:
            probe.record_message(None)
            self.listener.on_disconnect(rank)

        rank.probes.append(probe)
        probe.connection.on_message, probe.connection.on_close = on_message, on_close
