"""Pure functions that infer why Slurm is ending a job, and decide whether to requeue it."""

from collections.abc import Sequence
from dataclasses import dataclass

from launchpad.job_environment import TerminationNotice
from launchpad.record.run_directory import Event
from launchpad.schedulers.slurm.client import JobInfo

MAX_IDLE_INSTANCES = 3


def infer_termination_notice(
    job_info: JobInfo, job_id: str, restart_count: int, now: float
) -> TerminationNotice | None:
    """Return None if the job is still running, or was cancelled, which no field indicates."""
    is_requeued = job_info.restart_count > restart_count
    if job_info.was_preempted and job_info.state == "RUNNING":
        remaining_s = max(job_info.end_time - now, 1) if job_info.end_time else None
        return TerminationNotice("preempted", f"Slurm is preempting job {job_id}", remaining_s)
    if job_info.reason == "TimeLimit" or job_info.state == "TIMEOUT":
        return TerminationNotice("time-limit", f"Slurm job {job_id} has reached its time limit")
    if job_info.reason == "NodeDown" or job_info.state == "NODE_FAIL":
        return TerminationNotice("node-lost", f"Slurm has lost a node of job {job_id}")
    if is_requeued:
        return TerminationNotice("preempted", f"Slurm has requeued job {job_id}")
    if job_info.state == "PREEMPTED":
        return TerminationNotice("preempted", f"Slurm has preempted job {job_id}")
    return None


@dataclass(frozen=True)
class RequeueState:
    """The inputs of the requeue decision."""

    is_requested: bool | None  # None if the user has not specified it
    has_checkpoint: bool
    idle_instance_count: int  # consecutive job instances without progress, including this one


def build_requeue_state(
    is_requested: bool | None, events: Sequence[Event], abandoned_run_count: int = 0
) -> RequeueState:
    has_checkpoint, idle_instance_count = False, 0
    for event in events:
        has_checkpoint |= event["type"] == "checkpoint"
        if event["type"] in ("run-started", "run-resumed"):
            idle_instance_count += 1
        elif event["type"] in ("submitted", "attempt-started"):
            idle_instance_count = 0  # the restart policy limits attempts
    return RequeueState(is_requested, has_checkpoint, max(idle_instance_count, abandoned_run_count))


def find_requeue_blocker(job_info: JobInfo, cause: str | None, state: RequeueState) -> str | None:
    """Return the reason not to requeue a job that is still running, or None to requeue it."""
    if not job_info.is_batch:
        return "only a batch job can be requeued"
    if state.is_requested is False:
        return "requeueing is turned off for this job"
    if not job_info.may_requeue:
        return "Slurm does not let this job be requeued"
    if state.is_requested is None and (cause == "time-limit" or not state.has_checkpoint):
        return "its script does not ask to be requeued (#SBATCH --requeue)"
    if cause == "time-limit" and not state.has_checkpoint:
        return "it saved no checkpoint, so it would start from the beginning again"
    if state.idle_instance_count >= MAX_IDLE_INSTANCES:
        return f"it was started {state.idle_instance_count} times in a row without progress"
    return None
