"""Creates a run's Job and records it, for `launchpad submit` and `launchpad resume`."""

import sys
from collections.abc import Mapping

from launchpad.record.run_directory import RunDirectory
from launchpad.schedulers.k8s import ApiObject, get_main_container
from launchpad.schedulers.k8s.client import KubernetesClient
from launchpad.schedulers.k8s.job_lifecycle import (
    check_admission,
    create_job,
    delete_job,
    list_run_jobs,
)
from launchpad.schedulers.k8s.reader_pod import build_reader_spec
from launchpad.schedulers.submission import record_submission
from launchpad.text import strip_control_codes
lazy from launchpad.code_snapshot.submission import SubmittedCode, record_bundle
lazy from launchpad.schedulers.k8s.manifests import build_manifests
lazy from launchpad.schedulers.k8s.options import KubernetesOptions
lazy from launchpad.spec.job import JobSpec


def submit_job(
    client: KubernetesClient | None,
    spec: JobSpec,
    options: KubernetesOptions,
    run_directory: RunDirectory,
    env: Mapping[str, str],
    adopted: bool | None = None,
) -> None:
    """Create the run's Job, and delete any earlier Job of the same run."""
    manifests = build_manifests(spec, options, run_directory.id, env)
    objects, root = manifests.parse_objects(), manifests.layout.code_directory
    print_messages(manifests.bundle.format_warnings())
    client = client or KubernetesClient.from_kubeconfig(options.context, options.namespace)
    check_admission(client, objects)
    previous_jobs = list_run_jobs(client, run_directory.id)
    with create_job(client, objects):
        for job in previous_jobs:
            delete_job(client, job)
        location = build_location(client, objects[0]) | {"adopted": adopted}
        code = (
            record_bundle(manifests.bundle, root, run_directory) if root else SubmittedCode({}, [])
        )
        record_submission(run_directory, "k8s", spec, options, k8s=location, code=code.event)
    print_messages(code.messages)


def print_messages(messages: list[str]) -> None:
    for message in messages:
        print(strip_control_codes(f"launchpad: {message}"), file=sys.stderr)


def build_location(client: KubernetesClient, job: ApiObject) -> ApiObject:
    """Return the data needed to reach the run directory, even after the Job is deleted."""
    pod = job["spec"]["template"]["spec"]
    main_container = get_main_container(pod)
    run_path = next(
        entry["value"] for entry in main_container["env"] if entry["name"] == "LAUNCHPAD_RUN"
    )
    return {
        "context": client.context,
        "namespace": client.namespace,
        "job": job["metadata"]["name"],
        "folder": run_path.replace("$$", "$"),
        "launchpad": main_container["command"][0].replace("$$", "$"),
        "reader": build_reader_spec(pod),
    }
