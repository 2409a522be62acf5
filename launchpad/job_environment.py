"""The interface between the supervisor and its scheduler: placement, termination and requeue."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from launchpad.record.run_directory import Event
from launchpad.serialization import Key
from launchpad.spec.job import JobSpec

RUN_VARIABLE = "LAUNCHPAD_RUN"
STDOUT_IS_LOG_VARIABLE = "LAUNCHPAD_STDOUT_IS_LOG"  # "1" where a scheduler collects stdout


@dataclass(frozen=True)
class TerminationNotice:
    """The scheduler's reason for terminating a node, such as preemption or a time limit."""

    cause: Annotated[str, Key("cause")]
    evidence: Annotated[str, Key("evidence")]
    # Until the scheduler kills the remaining processes.
    seconds_left: Annotated[float | None, Key("seconds_left")] = None


@dataclass(frozen=True)
class RunResult:
    """The final state of a run on one node, and launchpad's exit code."""

    # `queued` if the scheduler must restart this node, or the entire job.
    state: Annotated[str, Key("state")]
    reason: Annotated[str | None, Key("reason")]
    exit_code: Annotated[int, Key("exit_code")]
    cause: Annotated[str | None, Key("cause")] = None
    excluded_hosts: Annotated[tuple[str, ...], Key("avoid_hosts")] = ()
    diagnosis_text: Annotated[str, Key("screen")] = ""  # the last diagnosis


class JobEnvironment:
    """The default behaviour, without a scheduler. Slurm and Kubernetes have subclasses."""

    requeues_whole_job = False
    """If so, a job that loses a node ends as `queued`. If not, the other nodes wait for it."""
    signals_reach_ranks = False
    """Whether the scheduler signals every process of the job, and not launchpad alone."""
    join_timeout_s = 600.0

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        self.env = env

    def resolve_placement(self, spec: JobSpec) -> JobSpec:
        """Set `nodes`, `node_rank`, `master_addr` and `master_port`. Called first on each node."""
        return spec

    def get_job_key(self) -> str:
        """Return a key that is equal on all nodes of this job, and unique among jobs."""
        return ""

    def get_run_directory_path(self, spec: JobSpec) -> Path | None:
        """Return the directory to reuse or create at each start of the job. None for a new run."""
        return Path(self.env[RUN_VARIABLE]) if self.env.get(RUN_VARIABLE) else None

    def get_job_identity(self) -> dict[str, object]:
        """Return the fields, recorded at the leader's start, that identify the scheduler's job."""
        return {}

    def poll_termination_notice(self) -> TerminationNotice | None:
        """Return a notice that has no signal, such as an imminent time limit. Must be cheap."""
        return None

    def classify_signal(self, signal_number: int) -> TerminationNotice | None:
        """Return None if a user sent the signal to cancel the run. Runs in a thread; may block."""
        return None

    def explain_previous_termination(
        self, node: int, previous_events: Sequence[Event]
    ) -> TerminationNotice | None:
        """Return why the previous agent of `node` terminated, if known."""
        return None

    def check_checkpoint_durability(self, path: str) -> str | None:
        """Return a warning if a checkpoint at `path` would be lost with this node."""
        return None

    def handle_missing_nodes(self, missing_nodes: Sequence[int]) -> None:
        """Called in a thread, every few seconds, on each node that waits for others to join."""

    def finalize_node(self, node: int, result: RunResult) -> RunResult:
        """Called last on each node, after its ranks have exited. Return the result to record."""
        return result
