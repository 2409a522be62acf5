"""The options of `submit --on k8s`."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from launchpad.spec import values
from launchpad.spec.patterns import PatternConstraint, build_text_schema
from launchpad.spec.scheduler_options import REPEATABLE, SchedulerOptions

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL_VALUE = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_NAME}/)?{_LABEL_VALUE}"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_PATH = r"/[^:\x00-\x1f]*"

VOLUME = re.compile(
    rf"(?:(?P<claim>{_NAME})(?:/(?P<folder>[^:\x00-\x1f]+))?|(?P<host>{_PATH}))"
    rf":(?P<path>{_PATH})(?::(?P<mode>ro|rw|shared))?"
)
SECRET = re.compile(
    rf"(?P<variable>{_VARIABLE})=(?P<source>{_NAME})/(?P<key>[\w.-]+)"
    rf"|(?P<name>{_NAME})(?::(?P<path>{_PATH}))?"
)
TOLERATION = re.compile(
    rf"(?P<key>{_KEY})(?:=(?P<value>{_LABEL_VALUE}))?"
    r"(?::(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)


def _validate_variable(text: str) -> str:
    if not re.match(rf"{_VARIABLE}(=|\Z)", text):
        raise ValueError("expected NAME=VALUE, or NAME alone for its value in this shell")
    return text


Label = Annotated[
    str, PatternConstraint(_LABEL, "at most 63 lower-case letters, digits and dashes")
]
Name = Annotated[
    str, PatternConstraint(_NAME, "a name of lower-case letters, digits, dashes and dots")
]
Image = Annotated[
    str, PatternConstraint(r"[!-~]{1,1000}", "an image's name and tag, with no spaces")
]
Volume = Annotated[
    str, PatternConstraint(VOLUME, "CLAIM:/PATH, CLAIM/SUBPATH:/PATH:ro or /ON/NODE:/PATH")
]
Secret = Annotated[str, PatternConstraint(SECRET, "SECRET, SECRET:/PATH or VARIABLE=SECRET/KEY")]
Selector = Annotated[
    str, PatternConstraint(rf"{_KEY}=(?:{_LABEL_VALUE})?", "a node's label, as KEY=VALUE")
]
Toleration = Annotated[
    str, PatternConstraint(TOLERATION, "a taint, as KEY, KEY=VALUE or KEY:NoSchedule")
]
Resource = Annotated[
    str, PatternConstraint(rf"{_NAME}/{_LABEL_VALUE}", "a name such as amd.com/gpu")
]
Devices = Annotated[
    str, PatternConstraint(rf"{_NAME}/{_LABEL_VALUE}(?:=[1-9]\d{{0,3}})?", "rdma/hca or rdma/hca=4")
]
User = Annotated[
    str, PatternConstraint(r"\d{1,9}(?::\d{1,9})?", "numbers, such as 1000 or 1000:100")
]
Variable = Annotated[
    str, AfterValidator(_validate_variable), build_text_schema(rf"{_VARIABLE}(?:=[\s\S]*)?")
]
PodPath = Annotated[str, PatternConstraint(r"/[^\x00-\x1f]*", "an absolute path in the pod")]


class KubernetesOptions(SchedulerOptions):
    only_before_script = frozenset({"env", "context", "secret", "code", "workdir"})

    image: Image | None = Field(
        None, title="IMAGE", description="An image with launchpad installed."
    )
    volume: Annotated[tuple[Volume, ...], REPEATABLE] = Field(
        (), title="CLAIM:/PATH", description="The first holds the run directory. Repeatable."
    )
    code: values.UserPath | None = Field(
        None,
        title="DIR",
        description="Directory to send. Default: the current one, if it has SCRIPT.",
    )
    workdir: PodPath | None = Field(
        None, title="DIR", description="Send no code, and start in this directory of the pod."
    )
    job_name: str | None = Field(None, title="NAME", description="Default: the script's name.")
    namespace: Label | None = Field(None, title="NAME", description="Default: the context's.")
    context: str | None = Field(None, title="NAME", description="Default: the current one.")
    pull_secret: Annotated[tuple[Name, ...], REPEATABLE] = Field(
        (), title="NAME", description="For a private image. Repeatable."
    )
    env: Annotated[tuple[Variable, ...], REPEATABLE] = Field(
        (), title="NAME[=VALUE]", description="A variable for the job. Repeatable."
    )
    secret: Annotated[tuple[Secret, ...], REPEATABLE] = Field(
        (), title="NAME[:/PATH]", description="A Secret, as variables or as files. Repeatable."
    )
    cpus: float | None = Field(
        None, ge=0.001, le=10000, title="N", description="CPUs for each pod. Default: 1 per rank."
    )
    memory: values.Size | None = Field(
        None, title="SIZE", description="Each pod's limit. Default: from --ram-per-rank, or none."
    )
    shm_size: values.Size | None = Field(
        None, title="SIZE", description="Size of /dev/shm. Default: 4G per GPU, else 1G per rank."
    )
    gpu_resource: Resource = Field(
        "nvidia.com/gpu",
        title="NAME",
        description="The GPU resource name. Default: nvidia.com/gpu.",
    )
    rdma: Annotated[tuple[Devices, ...], REPEATABLE] = Field(
        (), title="NAME[=N]", description="RDMA devices for each pod: rdma/hca=1. Repeatable."
    )
    node_selector: Annotated[tuple[Selector, ...], REPEATABLE] = Field(
        (), title="KEY=VALUE", description="A label that nodes need. Repeatable."
    )
    toleration: Annotated[tuple[Toleration, ...], REPEATABLE] = Field(
        (), title="TAINT", description="A taint to tolerate: KEY[=VALUE][:EFFECT]. Repeatable."
    )
    priority_class: Name | None = Field(None, title="NAME", description="The pods' PriorityClass.")
    kueue_queue: Name | None = Field(None, title="NAME", description="Wait in this LocalQueue.")
    service_account: Name | None = Field(
        None, title="NAME", description="Lets the job replace a pod on a dead node."
    )
    run_as: User = Field("1000", title="UID[:GID]", description="The job's user. Default: 1000.")
    fs_group: int | None = Field(
        None, ge=0, title="GID", description="Have Kubernetes give the volumes to this group."
    )
    grace_period: values.Duration = Field(
        300, le=86400, title="TIME", description="Time to save after an eviction. Default: 5m."
    )
    pod_wait: values.Duration = Field(
        3600, le=1e8, title="TIME", description="How long pods wait for another. Default: 1h."
    )
    launchpad_path: str = Field(
        "launchpad", min_length=1, title="PATH", description="In the image. Default: on its PATH."
    )
    pod_patch: values.UserPath | None = Field(
        None, title="FILE", description="YAML to merge into the pod's spec."
    )
