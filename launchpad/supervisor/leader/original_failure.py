"""Locates an attempt's failure, and reports it if no restart gets past it."""

from collections.abc import Mapping
from dataclasses import replace

from launchpad.checkpoints.resume.failure_point import FailurePoint
from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.result import Diagnosis
from launchpad.job_environment import RunResult
from launchpad.policy.failure import is_external


def locate_failure(
    attempt_number: int,
    diagnosis: Diagnosis | None,
    exception_stacks: Mapping[int, tuple[str, ...]],
    catalogue: Catalogue,
) -> FailurePoint:
    """`diagnosis` is None for a cancelled attempt. `exception_stacks` is by rank."""
    cause = diagnosis.cause if diagnosis else None
    if diagnosis is None or cause is None or is_external(cause, catalogue):
        return FailurePoint(attempt_number, cause)
    failure_point = FailurePoint(attempt_number, cause, is_external=False)
    if stack := next(filter(None, map(exception_stacks.get, diagnosis.ranks)), None):
        return replace(failure_point, stack=stack, is_exception=True)
    return replace(failure_point, stack=(diagnosis.place,) if diagnosis.place else ())


def blame_original_failure(
    result: RunResult, failure_point: FailurePoint, original_diagnosis_text: str
) -> RunResult:
    location = f" at {failure_point.stack[-1]}" if failure_point.stack else ""
    original = f"attempt {failure_point.attempt} failed with {failure_point.cause}{location}"
    return replace(
        result,
        reason=f"{original}, and no restart got past it: {result.reason}",
        cause=failure_point.cause,
        diagnosis_text="\n".join(filter(None, (original_diagnosis_text, result.diagnosis_text))),
    )
