"""Decides whether a wrapped command continues, reruns or ends after one of its jobs has ended."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from launchpad.errors import ExitCode
from launchpad.job_environment import RunResult
from launchpad.supervisor.agent.agent import Agent
from launchpad.supervisor.leader.attempt import AttemptResult
from launchpad.supervisor.leader.run_context import RunContext

_POLL_INTERVAL_S = 0.25
_MAX_POLLS_BEFORE_DIAGNOSIS = 20


async def continue_wrapped_command(
    context: RunContext,
    attempt_result: AttemptResult,
    result: RunResult | None,
    print_diagnosis: Callable[[], None],
) -> RunResult | None:
    """Return the run's result, or None to start another attempt.

    `result` is what the run's result would be if this job were the last, or None for a rerun.
    """
    wrapped_jobs = context.wrapped_jobs
    if result is None:
        wrapped_jobs.reset_for_rerun()
        return None
    if result.state == "succeeded":
        if not is_job_skipped(attempt_result):
            wrapped_jobs.failed_jobs.pop(wrapped_jobs.job_number, None)
        next_signature = attempt_result.next_job_signature
        if not wrapped_jobs.entrypoints and next_signature is None:
            context.reporter.warn("wrap", (), "no rank was seen, so nothing was watched")
    elif result.state == "failed" and not (
        context.signal_handler.request or attempt_result.lost_nodes
    ):
        reason = f"{result.cause}; {result.reason}"
        wrapped_jobs.failed_jobs[wrapped_jobs.job_number] = replace(result, reason=reason)
        next_signature = await _resume_command(context, print_diagnosis)
        print_diagnosis()
    else:
        return result
    if next_signature is None:
        result = wrapped_jobs.get_command_result(result)
        return (_verify_skipped_jobs(context) or result) if result.state == "succeeded" else result
    wrapped_jobs.select_next_job(next_signature)
    return None


def is_job_skipped(attempt_result: AttemptResult) -> bool:
    """Whether the command started another job before this attempt's job had a rank."""
    return attempt_result.next_job_signature is not None and not attempt_result.evidence.ranks


def _verify_skipped_jobs(context: RunContext) -> RunResult | None:
    """Fail the run if the command skipped a job that an earlier execution did not finish."""
    for job_number in () if context.spec.observe_only else context.wrapped_jobs.list_skipped():
        context.checkpoint_managers.select_job(job_number)
        if context.checkpoint_manager.restart.verifier.failure_point:
            reason = (
                f"job {job_number + 1} did not finish earlier, and the command skipped it "
                "this time; make it start an unfinished job again with the same arguments "
                "and variables"
            )
            return RunResult("failed", reason, ExitCode.FAILED)
    return None


async def _resume_command(context: RunContext, print_diagnosis: Callable[[], None]) -> int | None:
    """Let the command continue after a failed job, and return its next job's signature, if any.

    launchpad does not rerun the command, but it may retry by itself or continue a sweep.
    """
    resume_task = asyncio.ensure_future(context.agent_group.call(Agent.resume_command, ()))
    poll_count = 0
    while not (resume_task.done() or context.signal_handler.request):
        await asyncio.wait([resume_task], timeout=_POLL_INTERVAL_S)
        context.pop_requests()
        context.reporter.writer.send_heartbeat()
        if (poll_count := poll_count + 1) == _MAX_POLLS_BEFORE_DIAGNOSIS:
            print_diagnosis()
            context.reporter.log("the wrapped command is still running")
    if not resume_task.done():
        resume_task.cancel()
        return None
    return next(
        (signature for signature in resume_task.result().values() if signature is not None), None
    )
