"""The Kubernetes back end, and the constants that its modules share.

`container_init`, `completion_index`, `job_environment`, `unpack` and the sending side of `log_feed`
run in the job's pods. The other modules run on the client.
"""

from typing import Any

ApiObject = dict[str, Any]
"""A Kubernetes object, or a part of one, as decoded JSON."""

CONTAINER_NAME = "main"
RUN_LABEL = "launchpad/run"
JOB_LABEL = "batch.kubernetes.io/job-name"
WORK_DIRECTORY_NAME = "work"  # in the run directory: the code and the working directory
CODE_MOUNT = "/var/launchpad-code"

# The container's exit codes, which the Job's podFailurePolicy reads.
EXIT_REPLACE = 75
EXIT_CANCELLED = 130
EXIT_KILLED = 137


def get_main_container(pod_spec: ApiObject) -> ApiObject:
    containers: list[ApiObject] = pod_spec["containers"]
    return next(container for container in containers if container["name"] == CONTAINER_NAME)
