"""`KubernetesRunHandle`: manages a run on Kubernetes from the client.

The run directory is on a volume, so each command is executed in a pod.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_run_command
from launchpad.record.report import SUPERVISOR_LOST_REASON, Report, build_report, override_state
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.record.writer import RunWriter, write_private
from launchpad.schedulers.k8s import JOB_LABEL, ApiObject
from launchpad.schedulers.k8s.client import ApiError, ExecInterruptedError, KubernetesClient
from launchpad.schedulers.k8s.job_lifecycle import delete_job, list_run_jobs
from launchpad.schedulers.k8s.job_status import (
    JobStatus,
    evaluate_job,
    get_current_pods,
    get_pod_index,
    get_pod_phase,
    is_reachable,
    parse_timestamp,
)
from launchpad.schedulers.k8s.log_feed import LogFeed
from launchpad.schedulers.k8s.reader_pod import start_reader_pod
from launchpad.schedulers.run_handle import RunHandle
from launchpad.text import strip_control_codes
from launchpad.units import parse_duration
lazy from launchpad.schedulers.k8s.options import KubernetesOptions
lazy from launchpad.schedulers.k8s.submission import submit_job
lazy from launchpad.spec.renames import migrate_submission

_TERMINAL_STATES = ("succeeded", "failed", "cancelled")
_IDLE_TIMEOUT_S = 30
_RESPONSE_TIMEOUT_S = 200  # slightly longer than the timeout of the commands in the pod
_NEW_JOB_AGE_S = 30
_CANCELLED_REASON = "by `launchpad cancel`"


@dataclass(frozen=True)
class JobResources:
    job: ApiObject | None
    pods: list[ApiObject]
    status: JobStatus

    @property
    def exec_pod_names(self) -> list[str]:
        """Up to two reachable pods. Terminating pods come last: they may exit mid-command."""
        usable = sorted(
            filter(is_reachable, self.pods),
            key=lambda pod: ("deletionTimestamp" in pod["metadata"], get_pod_index(pod)),
        )
        return [pod["metadata"]["name"] for pod in usable[:2]]


class KubernetesRunHandle(RunHandle):
    """The local `run_directory` contains only the submission and the cached final report."""

    poll_interval_s = 5.0

    def __init__(self, run_directory: RunDirectory, submitted: Event) -> None:
        super().__init__(run_directory)
        self._location: ApiObject = submitted["k8s"]

    @cached_property
    def client(self) -> KubernetesClient:
        return KubernetesClient.from_kubeconfig(
            self._location["context"], self._location["namespace"]
        )

    def fetch_resources(self) -> JobResources:
        if not (jobs := list_run_jobs(self.client, self.run_directory.id)):
            return JobResources(None, [], JobStatus("cancelled", "its Job was deleted"))
        job = jobs[-1]
        pods = self.client.list("Pod", labelSelector=f"{JOB_LABEL}={job['metadata']['name']}")
        status = evaluate_job(job, pods)
        if status.state == "queued":
            status = evaluate_job(job, pods, self._fetch_warnings(job, pods))
        return JobResources(job, pods, status)

    def _fetch_warnings(self, job: ApiObject, pods: list[ApiObject]) -> list[ApiObject]:
        warnings = []
        for resource in (
            job,
            *[p for p in get_current_pods(pods).values() if get_pod_phase(p) == "Pending"][:3],
        ):
            selector = f"type=Warning,involvedObject.uid={resource['metadata']['uid']}"
            with suppress(ApiError):
                warnings += self.client.list("Event", fieldSelector=selector)
        return warnings

    def get_report(self) -> Report:
        resources, local_report = self.fetch_resources(), build_report(self.run_directory)
        remote_report, read_error = self._read_remote_report(resources)
        if remote_report is None and resources.exec_pod_names:
            resources = self.fetch_resources()  # the pods were terminating
            remote_report, read_error = self._read_remote_report(resources)
        state, reason = resources.status.state, resources.status.reason
        was_cancelled = local_report["state"] == "cancelled"
        if (
            resources.job is None
            and remote_report
            and remote_report["state"] in _TERMINAL_STATES
            and remote_report["reason"] != SUPERVISOR_LOST_REASON
        ):
            if remote_report["state"] == "succeeded" or not was_cancelled:
                state, reason = remote_report["state"], remote_report["reason"]
            else:
                reason = _CANCELLED_REASON
        elif resources.job is None and was_cancelled:
            reason = _CANCELLED_REASON
        report = local_report | (remote_report or {}) | {"folder": self._location["folder"]}
        report["command"] = report["command"] or local_report["command"]
        report["code"] = local_report["code"] or report["code"]  # a pod has no git repository
        if state == "queued" and (
            remote_report is None or remote_report["state"] in _TERMINAL_STATES
        ):
            report["submitted"] = local_report["submitted"]
        report["submissions"] = sorted({*local_report["submissions"], *report["submissions"]})
        return override_state(report, state, reason) | {
            "scheduler": self._describe_job(resources, read_error)
        }

    def get_details(self) -> Report:
        resources = self.fetch_resources()
        output = self._run_command(
            resources, ["pod-details"], _IDLE_TIMEOUT_S, allow_reader_pod=True
        )
        return dict(json.loads(output))

    def has_ended(self) -> bool:
        return self.fetch_resources().status.state in _TERMINAL_STATES

    def is_adopted(self) -> bool:
        return bool(self._location.get("adopted"))

    def _read_remote_report(self, resources: JobResources) -> tuple[Report | None, str | None]:
        """Return the report from the volume, or None and the reason that it is unavailable."""
        cache_file = self.run_directory.path / "report.json"
        has_ended = resources.status.state in _TERMINAL_STATES and not resources.exec_pod_names
        cache_key = (
            resources.job["metadata"]["name"] if resources.job else f"after {self._location['job']}"
        )
        with suppress(OSError, ValueError, KeyError):
            if has_ended and (cache := json.loads(cache_file.read_bytes()))["job"] == cache_key:
                return cache["report"], None
        if (
            not resources.exec_pod_names
            and resources.status.state == "queued"
            and self._is_starting(resources)
        ):
            return None, "no pod is running yet"
        try:
            remote_report = json.loads(
                self._run_command(
                    resources, ["report", "--json"], _IDLE_TIMEOUT_S, allow_reader_pod=True
                )
            )
        except ApiError as error:
            if error.status in (401, 403) and resources.exec_pod_names:
                raise
            return None, "no pod has created it" if "there is no run" in str(error) else str(error)
        if has_ended:
            write_private(
                cache_file, json.dumps({"job": cache_key, "report": remote_report}).encode()
            )
        return remote_report, None

    def _is_starting(self, resources: JobResources) -> bool:
        """Return whether the job's own pods will be running as soon as a reader pod would."""
        assert resources.job is not None
        is_scheduled = any(
            get_pod_phase(p) == "Pending" and "nodeName" in p["spec"] for p in resources.pods
        )
        start_time = resources.job.get("status", {}).get("startTime")
        is_new = not start_time or time.time() - parse_timestamp(start_time) < _NEW_JOB_AGE_S
        is_resumed = (
            sum(event["type"] == "submitted" for event in self.run_directory.read_events()) > 1
        )
        return is_scheduled or (is_new and not is_resumed)

    def _describe_job(self, resources: JobResources, read_error: str | None) -> ApiObject:
        name = resources.job["metadata"]["name"] if resources.job else self._location["job"]
        summary = f"Job {name} in namespace {self.client.namespace}"
        if resources.job:
            running_count = sum(map(is_reachable, resources.pods))
            summary += f", {running_count} of {resources.job['spec']['completions']} pods running"
        else:
            summary += " no longer exists"
        pods = [
            {"index": index, "name": pod["metadata"]["name"], "phase": get_pod_phase(pod)}
            | {"node": pod["spec"].get("nodeName")}
            for index, pod in get_current_pods(resources.pods).items()
        ]
        return {
            "name": "k8s",
            "job": name,
            "summary": summary
            + (f"; the run directory was not read: {read_error}" if read_error else ""),
            "context": self.client.context,
            "namespace": self.client.namespace,
            "pods": pods,
            "folder_unread": read_error,
        }

    def _stream_command(
        self, pod: str, arguments: Sequence[str], idle_timeout_s: float
    ) -> Iterator[bytes]:
        return self.client.execute_in_pod(
            pod, [self._location["launchpad"], *arguments], idle_timeout_s
        )

    def _iterate_exec_pods(self, resources: JobResources, allow_reader_pod: bool) -> Iterator[str]:
        yield from resources.exec_pod_names
        if resources.exec_pod_names or not allow_reader_pod:
            return
        if resources.status.is_image_unusable:
            raise ApiError(
                "no pod of this image can run",
                fix=f"see `{format_run_command('status', self.run_directory)}`",
            )
        timeout_s = 15 if resources.status.state == "queued" else 600
        with start_reader_pod(
            self.client, self.run_directory.id, self._location["reader"], timeout_s
        ) as pod:
            yield pod

    def _run_command(
        self,
        resources: JobResources,
        arguments: list[str],
        idle_timeout_s: float,
        allow_reader_pod: bool = False,
    ) -> str:
        """Run `launchpad ARGUMENTS RUN_DIRECTORY` in a pod, and return its stdout."""
        failure: LaunchpadError | None = None
        for pod in self._iterate_exec_pods(resources, allow_reader_pod):
            try:
                output = b"".join(
                    self._stream_command(
                        pod, [*arguments, self._location["folder"]], idle_timeout_s
                    )
                )
            except ExecInterruptedError as error:
                failure = error
            else:
                return output.decode(errors="replace")
        raise failure or self.build_not_running_error(resources.status.state)

    def read_logs(
        self, rank: int | None, attempt: int | None, follow: bool, tail: int | None
    ) -> Iterator[str]:
        feed = LogFeed(self._location["folder"], rank, attempt, tail)
        logged_reason, failure_count = None, 0
        while True:
            resources = self.fetch_resources()
            is_following = follow and resources.status.state not in _TERMINAL_STATES
            if is_following and resources.status.reason not in (None, logged_reason):
                logged_reason = resources.status.reason
                print(strip_control_codes(f"launchpad: {logged_reason}"), file=sys.stderr)
            if (
                resources.status.is_image_unusable
                and not is_following
                and not resources.exec_pod_names
            ):
                break
            try:
                for pod in self._iterate_exec_pods(resources, allow_reader_pod=not is_following):
                    arguments = ["pod-logs", feed.build_request(is_following)]
                    yield from feed.decode_output(
                        self._stream_command(pod, arguments, _IDLE_TIMEOUT_S)
                    )
                    break
                if not is_following:
                    break
            except ExecInterruptedError:
                failure_count += not is_following
                if failure_count > 2:
                    raise
            time.sleep(1)
        yield from feed.flush()
        if not feed.has_logs:
            reason_suffix = f": {resources.status.reason}" if resources.status.reason else ""
            raise self._build_no_log_error(rank, attempt, reason_suffix)

    def _build_no_log_error(
        self, rank: int | None, attempt: int | None, reason_suffix: str
    ) -> LaunchpadError:
        description = "such log" if (rank, attempt) != (None, None) else f"log{reason_suffix}"
        return LaunchpadError(
            f"run {self.run_directory.id} has no {description}",
            fix="ranks and attempts count from 0; "
            f"see `{format_run_command('report', self.run_directory)}`",
        )

    def dump_stacks(self) -> dict[str, str]:
        resources = self.fetch_resources()
        output = self._run_command(resources, ["stacks", "--json"], _RESPONSE_TIMEOUT_S)
        return dict(json.loads(output))

    def request_checkpoint(self, timeout: str) -> str | None:
        arguments = ["checkpoint", f"--timeout={timeout}"]
        return self._run_command(
            self.fetch_resources(), arguments, parse_duration(timeout) + _IDLE_TIMEOUT_S
        ).strip()

    def cancel(self, now: bool) -> str:
        """Cancel the run and delete its objects. If it has already ended, only delete them."""
        resources = self.fetch_resources()
        if resources.job is None:
            raise self.build_not_running_error(self.get_report()["state"])
        if resources.status.state not in _TERMINAL_STATES and resources.exec_pod_names:
            # The pods exit before they respond. If none gets the request, deletion ends the run.
            with suppress(ApiError):
                self._run_command(resources, ["cancel", *["--now"] * now], _IDLE_TIMEOUT_S)
        state = (
            resources.status.state if resources.status.state in _TERMINAL_STATES else "cancelled"
        )
        for job in list_run_jobs(self.client, self.run_directory.id):
            delete_job(self.client, job, force=now)
        if state == "cancelled":
            writer = RunWriter(self.run_directory)
            writer.record("run-ended", state=state, reason=_CANCELLED_REASON, exit_code=None)
            writer.close()
        return state

    def resume(self, args: Sequence[str] | None, detach: bool) -> int:
        spec = self.get_resume_spec(args, "submitted")
        submitted = [
            event for event in self.run_directory.read_events() if event["type"] == "submitted"
        ]
        options = KubernetesOptions.model_validate(migrate_submission(submitted[-1])["options"])
        self.change_directory(spec.cwd)
        # Do not send local environment variables that another machine's submission names.
        env = {} if self.is_adopted() else os.environ
        submit_job(
            self.client,
            spec,
            options,
            self.run_directory,
            env,
            adopted=self._location.get("adopted"),
        )
        follow_command = format_run_command("logs -f", self.run_directory)
        print(f"launchpad: submitted again; `{follow_command}`", file=sys.stderr)
        print(self.run_directory.id)
        return 0
