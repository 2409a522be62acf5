"""`KubernetesScheduler`: renders, submits and looks up jobs for `--on k8s`.

A job is an Indexed Job that owns a headless Service, a NetworkPolicy and Secrets.
"""

import json
import os
import re
import sys
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.record.lookup import (
    create_run,
    discard_run,
    generate_run_id,
    get_index_directory,
    register_run,
)
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.record.writer import write_private
from launchpad.schedulers.k8s.client import KubernetesClient
from launchpad.schedulers.k8s.job_lifecycle import list_run_jobs
from launchpad.schedulers.k8s.run_handle import KubernetesRunHandle
from launchpad.schedulers.k8s.submission import build_location, print_messages, submit_job
from launchpad.schedulers.run_handle import RunHandle
from launchpad.schedulers.submission import record_submission
lazy from launchpad.schedulers.k8s.manifests import SUBMISSION_ANNOTATION, build_manifests
lazy from launchpad.schedulers.k8s.options import KubernetesOptions
lazy from launchpad.spec.job import JobSpec
lazy from launchpad.spec.renames import migrate_submission


class KubernetesScheduler:
    def render(self, spec: JobSpec, options: KubernetesOptions) -> str:
        manifests = build_manifests(spec, options, generate_run_id(), with_secrets=False)
        print_messages(manifests.bundle.format_warnings())
        return manifests.text

    def submit(self, spec: JobSpec, options: KubernetesOptions) -> RunHandle:
        try:
            run_directory = create_run(_get_local_run_dir())
        except LaunchpadError:  # the home directory is not writable
            run_directory = create_run(None)
        try:
            submit_job(None, spec, options, run_directory, os.environ)
        except BaseException:
            discard_run(run_directory)
            raise
        if spec.nodes > 1 and not options.service_account:
            print(
                "launchpad: note: without --service-account (k8s/rbac.yaml), a pod on a dead node "
                "is replaced only once the cluster removes that node",
                file=sys.stderr,
            )
        return self.open_run(run_directory, _find_last_submission(run_directory))

    def open_run(self, run_directory: RunDirectory, submitted: Event) -> RunHandle:
        return KubernetesRunHandle(run_directory, submitted)

    def find_run(self, address: str) -> RunHandle:
        match = re.fullmatch(r"(?:([a-z0-9-]{1,63})/)?([A-Za-z0-9][\w.-]{0,62})", address, re.ASCII)
        if not match:
            raise LaunchpadError(
                f"k8s:{address} names no run", fix="write k8s:ID or k8s:NAMESPACE/ID"
            )
        namespace, run_id = match.groups()
        run_directory = RunDirectory((get_index_directory() / run_id).resolve())
        if not run_directory.event_log.exists():
            run_directory = _adopt_run(KubernetesClient.from_kubeconfig(None, namespace), run_id)
        return self.open_run(run_directory, _find_last_submission(run_directory))


def _get_local_run_dir() -> Path:
    """The local record is small and independent of the project. --run-dir is a path in the pod."""
    return get_index_directory().parent / "k8s"


def _find_last_submission(run_directory: RunDirectory) -> Event:
    if submissions := [event for event in run_directory.read_events() if "k8s" in event]:
        return submissions[-1]
    raise LaunchpadError(f"run {run_directory.id} is not on Kubernetes", fix="omit `k8s:`")


def _adopt_run(client: KubernetesClient, run_id: str) -> RunDirectory:
    """Create the local run directory of a run that was submitted elsewhere or with kubectl."""
    if not (jobs := list_run_jobs(client, run_id)):
        raise LaunchpadError(
            f"namespace {client.namespace} has no Job of run {run_id}",
            fix=f"`{client.format_kubectl_command('get', 'jobs', '-L', 'launchpad/run')}` lists "
            "them; write k8s:NAMESPACE/ID for another namespace",
        )
    run_directory = RunDirectory(_get_local_run_dir() / run_id)
    patch_file = run_directory.path / "pod-patch.json"
    try:
        submission = migrate_submission(
            json.loads(jobs[-1]["metadata"]["annotations"][SUBMISSION_ANNOTATION])
        )
        spec = JobSpec.model_validate(submission["spec"])
        local_options = {"code": None, "pod_patch": patch_file, "namespace": client.namespace}
        options = KubernetesOptions.model_validate(submission["options"] | local_options)
        location = build_location(client, jobs[-1]) | {"adopted": True}
        if not options.workdir:
            raise KeyError("workdir")
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        raise LaunchpadError(
            f"Job {jobs[-1]['metadata']['name']} has an unexpected format ({error!r:.200})",
            fix="use the release of launchpad that submitted it",
        ) from None
    try:
        run_directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchpadError(
            f"cannot write to {run_directory.path}: {error.strerror}",
            fix="set XDG_STATE_HOME to a writable directory",
        ) from None
    write_private(patch_file, json.dumps(submission.get("patch"), ensure_ascii=False).encode())
    record_submission(run_directory, "k8s", spec, options, k8s=location)
    register_run(run_directory)
    return run_directory
