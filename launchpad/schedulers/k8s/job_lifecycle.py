"""Validates, creates and deletes a Job and the objects that it owns. Creation is all or nothing."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy

from kubernetes.utils import parse_quantity

from launchpad.errors import LaunchpadError
from launchpad.schedulers.k8s import JOB_LABEL, RUN_LABEL, ApiObject
from launchpad.schedulers.k8s.client import ApiError, KubernetesClient, QuotaError
from launchpad.schedulers.k8s.job_status import has_ended, is_node_unreachable, is_stuck_terminating

_POLL_INTERVAL_S = 0.3


def check_admission(client: KubernetesClient, objects: Sequence[ApiObject]) -> None:
    """Dry-run the Job and a pod: the API server accepts a Job even if it would reject its pods."""
    job = objects[0]
    client.create(job, dry_run=True)
    _check_volume_claims(client, job)
    spec = job["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": job["metadata"]["name"]}}
    is_queued = job["spec"].get("suspend")  # current quota usage is irrelevant for a queued Job
    try:
        # Quotas are checked per pod, and a partly started job would hold idle GPUs.
        if not is_queued and job["spec"]["completions"] > 1:
            _check_quota(client, pod | {"spec": _scale_resources(spec, job["spec"]["completions"])})
        client.create(pod | {"spec": spec}, dry_run=True)
    except QuotaError:
        if not is_queued:
            raise


def _check_quota(client: KubernetesClient, combined_pod: ApiObject) -> None:
    try:
        client.create(combined_pod, dry_run=True)
    except QuotaError:
        raise
    except ApiError:  # for example a LimitRange, which the individual pods may satisfy
        return


def _scale_resources(spec: ApiObject, count: int) -> ApiObject:
    spec = deepcopy(spec)
    for container in spec["containers"]:
        for kind in ("requests", "limits"):
            amounts = container.get("resources", {}).get(kind, {})
            amounts |= {name: f"{parse_quantity(n) * count:f}" for name, n in amounts.items()}
    return spec


def _check_volume_claims(client: KubernetesClient, job: ApiObject) -> None:
    pod_count = job["spec"]["completions"]
    for volume in job["spec"]["template"]["spec"]["volumes"]:
        if not (name := volume.get("persistentVolumeClaim", {}).get("claimName")):
            continue
        if (claim := client.get("PersistentVolumeClaim", name)) is None:
            raise LaunchpadError(
                f"namespace {client.namespace} has no PersistentVolumeClaim {name}",
                fix=f"see `{client.format_kubectl_command('get', 'pvc')}`, "
                "or make one like k8s/examples/volume.yaml",
            )
        modes = claim.get("status", {}).get("accessModes") or claim["spec"]["accessModes"]
        if pod_count > 1 and not {"ReadWriteMany", "ReadOnlyMany"}.intersection(modes):
            raise LaunchpadError(
                f"claim {name} is {', '.join(modes)}, so {pod_count} nodes cannot share it",
                fix="use a ReadWriteMany volume, such as one on NFS, Lustre or CephFS",
            )


@contextmanager
def create_job(client: KubernetesClient, objects: Sequence[ApiObject]) -> Iterator[None]:
    """Create `objects`, run the `with` body while the Job is suspended, then let the Job start."""
    job, *owned = objects
    name = job["metadata"]["name"]
    handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(signal_number) is signal.SIG_DFL
    }
    try:
        created_job = client.create(job | {"spec": job["spec"] | {"suspend": True}})
        owner = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": name,
            "uid": created_job["metadata"]["uid"],
        }
        for resource in owned:
            client.create(
                resource | {"metadata": resource["metadata"] | {"ownerReferences": [owner]}}
            )
        yield
        if not job["spec"].get("suspend"):
            client.patch("Job", name, {"spec": {"suspend": False}})
    except BaseException:
        try:
            delete_job(client, job, force=True)
        except ApiError as error:
            print(
                f"launchpad: Job {name} may be left, suspended, as it cannot be deleted: {error}\n"
                f"  fix: {client.format_kubectl_command('delete', 'job', name)}",
                file=sys.stderr,
            )
        raise
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def delete_job(client: KubernetesClient, job: ApiObject, force: bool = False) -> None:
    """Delete the Job, and wait until its pods and the objects that it owns are deleted."""
    name, spec = job["metadata"]["name"], job["spec"]["template"]["spec"]
    client.delete("Job", name, propagationPolicy="Background")
    deadline = time.monotonic() + spec.get("terminationGracePeriodSeconds", 30) + 120
    while pods := client.list("Pod", labelSelector=f"{JOB_LABEL}={name}"):
        if time.monotonic() > deadline:
            pod_name = pods[0]["metadata"]["name"]
            raise ApiError(
                f"Job {name} is deleted, but its pod {pod_name} is still there",
                fix=f"see `{client.format_kubectl_command('describe', 'pod', pod_name)}`",
            )
        for pod in pods:
            # A pod on a dead node must be force-deleted. If it still runs, `CompletionIndex` fences
            # it.
            is_dead = has_ended(pod) or is_node_unreachable(pod) or is_stuck_terminating(pod)
            grace_s = pod["metadata"].get("deletionGracePeriodSeconds", 2)
            if is_dead and grace_s > 0:
                client.delete("Pod", pod["metadata"]["name"], gracePeriodSeconds=0)
            elif force and grace_s > 1:
                client.delete("Pod", pod["metadata"]["name"], gracePeriodSeconds=1)
        time.sleep(_POLL_INTERVAL_S)
    # The garbage collector does not delete these if the Job was created with kubectl.
    code_sources = [
        v["projected"]["sources"] for v in spec["volumes"] if v["name"] == "launchpad-code"
    ]
    owned = [(kind, name) for kind in ("Service", "NetworkPolicy", "Secret")]
    owned += [
        ("Secret", source["secret"]["name"]) for sources in code_sources for source in sources
    ]
    for kind, owned_name in owned:
        with suppress(ApiError):
            client.delete(kind, owned_name)


def list_run_jobs(client: KubernetesClient, run_id: str) -> list[ApiObject]:
    """Return the run's Jobs, oldest first. There are two while the run is being resumed."""
    jobs = client.list("Job", labelSelector=f"{RUN_LABEL}={run_id}")
    return sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"])
