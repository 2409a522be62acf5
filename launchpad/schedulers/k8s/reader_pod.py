"""Starts a temporary pod to read the run directory when the job has no running pod."""

import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from launchpad.schedulers.k8s import CONTAINER_NAME, RUN_LABEL, ApiObject, get_main_container
from launchpad.schedulers.k8s.client import ApiError, KubernetesClient
from launchpad.schedulers.k8s.job_status import find_pod_problem, has_ended, is_reachable

_MAX_LIFETIME_S = 1800  # limits the pod's lifetime if the client exits without deleting it
_WAIT_MESSAGE_DELAY_S = 10
_INHERITED_POD_FIELDS = (
    "securityContext",
    "imagePullSecrets",
    "serviceAccountName",
    "tolerations",
    "hostUsers",
)
_INHERITED_CONTAINER_FIELDS = ("image", "imagePullPolicy", "securityContext")
_INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HOME", "USER")


def build_reader_spec(pod: ApiObject) -> ApiObject:
    """Copy the image, user and persistent volumes of `pod`, but not its GPUs or secrets."""
    main_container = get_main_container(pod)
    volumes = [v for v in pod["volumes"] if not {"secret", "projected", "ephemeral"} & v.keys()]
    names = {volume["name"] for volume in volumes}
    container: ApiObject = {
        **{
            key: value
            for key, value in main_container.items()
            if key in _INHERITED_CONTAINER_FIELDS
        },
        "name": CONTAINER_NAME,
        "command": ["sleep", str(_MAX_LIFETIME_S)],
        "env": [
            v for v in main_container["env"] if v["name"] in _INHERITED_VARIABLES and "value" in v
        ],
        "volumeMounts": [
            mount for mount in main_container["volumeMounts"] if mount["name"] in names
        ],
        "resources": {
            "requests": {"cpu": "10m", "memory": "128Mi"},
            "limits": {"cpu": "1", "memory": "512Mi"},
        },
    }
    has_host_path = any("hostPath" in volume for volume in volumes)
    selector = {
        key: value
        for key, value in pod.get("nodeSelector", {}).items()
        if has_host_path or key == "kubernetes.io/arch"
    }
    fields = (*_INHERITED_POD_FIELDS, *(("nodeName",) if has_host_path else ()))
    return {
        **{key: pod[key] for key in fields if key in pod},
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _MAX_LIFETIME_S,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": selector,
        "containers": [container],
        "volumes": volumes,
    }


@contextmanager
def start_reader_pod(
    client: KubernetesClient, run_id: str, spec: ApiObject, timeout_s: float
) -> Iterator[str]:
    name = f"launchpad-reader-{secrets.token_hex(4)}"
    labels = {"app.kubernetes.io/managed-by": "launchpad", RUN_LABEL: run_id}
    metadata = {"name": name, "labels": labels}
    try:
        client.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        _wait_until_running(client, name, timeout_s)
        yield name
    finally:
        with suppress(ApiError):
            client.delete("Pod", name, gracePeriodSeconds=0)


def _wait_until_running(client: KubernetesClient, name: str, timeout_s: float) -> None:
    started_at, has_logged = time.monotonic(), False
    while (pod := client.get("Pod", name)) and not is_reachable(pod):
        problem, waited_s = find_pod_problem(pod), time.monotonic() - started_at
        reason = problem.reason if problem else f"pod {name} has ended"
        if has_ended(pod) or waited_s > timeout_s or (problem and problem.is_image_unusable):
            raise ApiError(
                f"no pod could be started to read the run directory: {reason}",
                fix="try again, or read the directory from your own pod",
            )
        if waited_s > _WAIT_MESSAGE_DELAY_S and not has_logged:
            print(f"launchpad: waiting to read the run directory: {reason}", file=sys.stderr)
            has_logged = True
        time.sleep(0.2)
