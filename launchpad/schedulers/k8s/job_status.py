"""Pure functions that derive a run's state from the status of its Job and pods."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from launchpad.schedulers.k8s import (
    CONTAINER_NAME,
    EXIT_CANCELLED,
    EXIT_KILLED,
    EXIT_REPLACE,
    RUN_LABEL,
    ApiObject,
    get_main_container,
)

_INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
_NON_FATAL_EXIT_CODES = (0, EXIT_REPLACE, 143, 255)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_MAX_REASONS = 3


@dataclass(frozen=True)
class JobStatus:
    state: str
    reason: str | None = None
    is_image_unusable: bool = False
    """The image cannot run launchpad, so a reader pod would fail too."""


def parse_timestamp(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def get_pod_index(pod: ApiObject) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX_ANNOTATION, -1))


def get_pod_phase(pod: ApiObject) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def has_ended(pod: ApiObject) -> bool:
    return get_pod_phase(pod) in ("Succeeded", "Failed")


def find_condition(resource: ApiObject, type: str, status: str = "True") -> ApiObject | None:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((c for c in conditions if (c["type"], c["status"]) == (type, status)), None)


def get_container_state(pod: ApiObject, state: str) -> ApiObject | None:
    for status in pod.get("status", {}).get("containerStatuses") or []:
        if status["name"] == CONTAINER_NAME and state in status.get("state", {}):
            return dict(status["state"][state])
    return None


def is_node_unreachable(pod: ApiObject) -> bool:
    """Return whether the control plane marked `pod` unready because its node stopped reporting."""
    is_unready = find_condition(pod, "Ready", "False") and find_condition(pod, "ContainersReady")
    return bool(is_unready and not pod["spec"].get("readinessGates") and not has_ended(pod))


def is_reachable(pod: ApiObject) -> bool:
    return get_container_state(pod, "running") is not None and not (
        is_node_unreachable(pod) or has_ended(pod)
    )


def is_stuck_terminating(pod: ApiObject, now: float | None = None) -> bool:
    """Return whether `pod` is being deleted, but has no running kubelet to terminate it."""
    deletion_time = pod["metadata"].get("deletionTimestamp")
    if not deletion_time or has_ended(pod):
        return False
    eviction = find_condition(pod, "DisruptionTarget") or {}
    is_overdue = (now or time.time()) > parse_timestamp(deletion_time) + 30
    return is_overdue or (
        is_node_unreachable(pod) and eviction.get("reason") == "DeletionByTaintManager"
    )


def get_current_pods(pods: Sequence[ApiObject]) -> dict[int, ApiObject]:
    """Return the newest pod of each completion index."""
    ordered = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    return dict(sorted({get_pod_index(pod): pod for pod in ordered}.items()))


def evaluate_job(
    job: ApiObject, pods: Sequence[ApiObject], warnings: Sequence[ApiObject] = ()
) -> JobStatus:
    if find_condition(job, "Complete") or find_condition(job, "SuccessCriteriaMet"):
        return JobStatus("succeeded")
    # `Failed` is set only when all pods have terminated, which a pod on a dead node never does.
    if failure := find_condition(job, "Failed") or find_condition(job, "FailureTarget"):
        return _evaluate_job_failure(failure, pods)
    if job["metadata"].get("deletionTimestamp"):
        return JobStatus("cancelled", "its Job is being deleted")
    if job["spec"].get("suspend"):
        queue = job["metadata"].get("labels", {}).get("kueue.x-k8s.io/queue-name")
        return JobStatus("queued", f"waiting in Kueue's queue {queue}" if queue else "suspended")
    current_pods, expected_count = get_current_pods(pods), job["spec"]["completions"]
    if len(current_pods) == expected_count and all(
        map(is_stuck_terminating, current_pods.values())
    ):
        resume = _format_command("resume", job)
        return JobStatus(
            "failed", f"every pod is on a dead node; `{resume}` starts new ones elsewhere"
        )
    problems = [
        pod_status
        for pod in current_pods.values()
        if (pod_status := find_pod_problem(pod, warnings))
    ]
    if len(current_pods) < expected_count:
        create_error = _find_latest_warning(warnings, job, "FailedCreate")
        missing = f"{expected_count - len(current_pods)} of {expected_count} pods"
        text = (
            f"{missing} cannot be created: {create_error}"
            if create_error
            else f"waiting for {missing}"
        )
        problems.append(JobStatus("queued", text))
    if not problems:
        return JobStatus("running")
    reasons = [str(problem.reason) for problem in problems[:_MAX_REASONS]]
    reasons += [f"and {len(problems) - _MAX_REASONS} more"] * (len(problems) > _MAX_REASONS)
    return JobStatus(
        "queued", "\n       ".join(reasons), any(p.is_image_unusable for p in problems)
    )


def _format_command(command: str, resource: ApiObject) -> str:
    run_id = resource["metadata"].get("labels", {}).get(RUN_LABEL, "")
    return f"launchpad {command} {run_id}".rstrip()


def find_pod_problem(pod: ApiObject, warnings: Sequence[ApiObject] = ()) -> JobStatus | None:
    name, node = f"pod {pod['metadata']['name']}", pod["spec"].get("nodeName")
    waiting = get_container_state(pod, "waiting") or {}
    detail = waiting.get("message") or waiting.get("reason")
    if get_pod_phase(pod) == "Succeeded":
        return None
    if get_pod_phase(pod) == "Failed":
        pod_status = _evaluate_terminated_pod(pod)
        return JobStatus(
            "queued", f"{name} has ended: {pod_status.reason}", pod_status.is_image_unusable
        )
    if is_stuck_terminating(pod):
        return JobStatus(
            "queued",
            f"{name} is stuck on {node}, which is dead. A job with --service-account replaces it; "
            f"else run `{_format_command('cancel', pod)}` and `{_format_command('resume', pod)}`",
        )
    if is_node_unreachable(pod):
        return JobStatus("queued", f"{name} is on {node}, which is unreachable")
    if unscheduled := find_condition(pod, "PodScheduled", "False"):
        reason = unscheduled.get("message", "").partition(" preemption:")[0]
        return JobStatus("queued", f"{name} is Pending, as it cannot be scheduled: {reason}")
    if waiting.get("reason") in _PULL_FAILURES:
        reason = _find_latest_warning(warnings, pod, "Failed", "Failed to pull") or detail
        text = f"{name} cannot pull its image ({reason}); check --image and --pull-secret"
        return JobStatus("queued", text, is_image_unusable=True)
    if waiting.get("reason", "").startswith("CreateContainer"):
        return JobStatus("queued", f"{name} cannot start: {detail}")
    if get_pod_phase(pod) == "Pending":
        warning = _find_latest_warning(warnings, pod, "Failed")
        activity = f"is starting on {node}" if node else "is waiting for a node"
        return JobStatus(
            "queued", f"{name} cannot start: {warning}" if warning else f"{name} {activity}"
        )
    return None


def _find_latest_warning(
    warnings: Sequence[ApiObject], resource: ApiObject, reason: str, message_prefix: str = ""
) -> str | None:
    events = [
        event
        for event in warnings
        if event.get("involvedObject", {}).get("uid") == resource["metadata"].get("uid")
        and event.get("reason", "").startswith(reason)
        and event.get("reason") != "FailedScheduling"
        and event.get("message", "").startswith(message_prefix)
    ]
    latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
    return latest.get("message")


def _evaluate_job_failure(failure: ApiObject, pods: Sequence[ApiObject]) -> JobStatus:
    failed_pods = [
        pod
        for pod in get_current_pods(pods).values()
        if (get_container_state(pod, "terminated") or {}).get("exitCode", 0)
        not in _NON_FATAL_EXIT_CODES
    ]
    # The condition's message names the pod that failed the Job. Other failures may be secondary.
    failed_pods.sort(key=lambda pod: pod["metadata"]["name"] not in failure.get("message", ""))
    if failed_pods and failure.get("reason") != "DeadlineExceeded":
        return _evaluate_terminated_pod(failed_pods[0])
    return JobStatus("failed", f"{failure.get('reason')}: {failure.get('message')}")


def _evaluate_terminated_pod(pod: ApiObject) -> JobStatus:
    terminated, status = get_container_state(pod, "terminated") or {}, pod.get("status", {})
    message = (terminated.get("message") or status.get("message") or "").strip()
    if terminated.get("reason") in ("StartError", "ContainerCannotRun"):
        container = get_main_container(pod["spec"])
        if "exec: " not in message:
            return JobStatus(
                "failed", f"the container cannot start: {message}", is_image_unusable=True
            )
        text = (
            f"the image {container['image']} has no {container['command'][0]} that can be run"
            f" ({message.rpartition('exec: ')[2].removesuffix(': unknown')}); install launchpad "
            "in it (k8s/Dockerfile), or give its path with --launchpad-path"
        )
        return JobStatus("failed", text, is_image_unusable=True)
    if terminated.get("exitCode") == EXIT_KILLED:
        is_oom = terminated.get("reason") == "OOMKilled"
        return JobStatus(
            "failed", "it ran out of memory (OOMKilled)" if is_oom else "it was killed"
        )
    if message.startswith("Traceback"):  # launchpad crashed at start-up, and this is its log
        return JobStatus("failed", message.rpartition("\n")[2], is_image_unusable=True)
    reason = message.partition("\n\n")[0] or f"exit code {terminated.get('exitCode')}"
    return JobStatus(
        "cancelled" if terminated.get("exitCode") == EXIT_CANCELLED else "failed", reason
    )
