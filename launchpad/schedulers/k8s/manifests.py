"""Renders a job's Kubernetes manifests from the templates in templates/k8s."""

import base64
import json
import math
import os
import re
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launchpad.code_snapshot.bundle import IGNORE_FILE, Bundle, pack_code
from launchpad.errors import LaunchpadError
from launchpad.redaction import contains_secret, redact_arguments
from launchpad.schedulers.k8s import CODE_MOUNT, WORK_DIRECTORY_NAME, ApiObject
from launchpad.schedulers.k8s.options import SECRET, TOLERATION, VOLUME, KubernetesOptions
from launchpad.schedulers.k8s.pod_layout import PodLayout, build_pod_layout
from launchpad.schedulers.k8s.pod_patch import patch_pod, read_patch
from launchpad.schedulers.node_command import build_node_command
from launchpad.spec.job import JobSpec
from launchpad.spec.load import dump_redacted
from launchpad.spec.script import get_script_argument
from launchpad.templating import get_builtin_template, render_template
from launchpad.text import REDACTED
from launchpad.units import format_size

SUBMISSION_ANNOTATION = "launchpad/submission"
MAX_NODES = 10_000
MAX_ARGUMENT_BYTES = 100 * 1024  # they are also stored in an annotation, limited to 256 KB

_MB, _GB = 1024**2, 1024**3
_PART_BYTES = 1000 * 1024  # a Secret holds 1 MiB
_LAUNCHER_RAM_BYTES = _GB  # for launchpad and torchrun
_MIN_RAM_PER_RANK_BYTES = 2 * _GB
_RESERVED_VARIABLE = re.compile(
    r"JOB_COMPLETION_INDEX|LAUNCHPAD_(SITE|CONFIG|RUN|SECRET|POD_\w+|HIDDEN_\d+)"
)
_SafeLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Manifests:
    text: str
    layout: PodLayout
    bundle: Bundle

    def parse_objects(self) -> list[ApiObject]:
        """Return the objects, with the Job first."""
        return list(yaml.load_all(self.text, _SafeLoader))


def build_manifests(
    spec: JobSpec,
    options: KubernetesOptions,
    run_id: str,
    env: Mapping[str, str] = os.environ,
    *,
    with_secrets: bool = True,
) -> Manifests:
    patch = read_patch(options.pod_patch) if options.pod_patch else {}
    _validate_submission(spec, options)
    plain_env, secret_env = _build_variables(options, env)
    values: dict[str, object] = {
        "name": _generate_job_name(spec, options),
        "run_id": run_id,
        "nodes": spec.nodes,
        "options": options,
        "plain": plain_env,
        "with_secrets": with_secrets,
        "code_mount": CODE_MOUNT,
        **_compute_resources(spec, options),
        **_build_pod_settings(options),
    }
    # The run directory depends on the volumes, and the patch can add volumes.
    empty_values: ApiObject = {"arguments": [], "private": {}, "code": [], "settings": {}}
    draft_pod = patch_pod(
        yaml.load(_render_manifest("pod", values | empty_values), _SafeLoader), patch
    )
    layout = build_pod_layout(spec, options, draft_pod, run_id)
    command, bundle = build_node_command(layout.spec), _pack_bundle(layout, is_private=with_secrets)
    values |= {
        "arguments": command.arguments,
        "private": {"LAUNCHPAD_SECRET": secrets.token_hex(32), **command.secret_env, **secret_env},
        "code": [
            bundle.packed[offset : offset + _PART_BYTES]
            for offset in range(0, len(bundle.packed), _PART_BYTES)
        ],
        "settings": {
            "LAUNCHPAD_RUN": layout.run_directory,
            "LAUNCHPAD_POD_WORKDIR": layout.workdir,
            "LAUNCHPAD_POD_LASTING": ":".join(map(str, layout.persistent_paths)),
            "LAUNCHPAD_POD_GRACE_S": _get_grace_period_s(draft_pod),
            "LAUNCHPAD_POD_WAIT_S": math.ceil(options.pod_wait),
        },
    }
    pod = _render_manifest("pod", values)
    if patch:
        pod = _dump_yaml(patch_pod(yaml.load(pod, _SafeLoader), patch))
    submission = _serialize_submission(layout, options, patch)
    text = _render_manifest("job", values | {"pod": pod, "submission": submission})
    return Manifests(text, layout, bundle)


def quote_for_yaml(value: object) -> str:
    """Quote `value` on one line, so that every YAML parser reads it as a string."""
    dumped = yaml.safe_dump(str(value), default_style='"', width=sys.maxsize, allow_unicode=True)
    return dumped.rstrip("\n")


def quote_for_kubelet(value: object) -> str:
    """Quote `value` for a field in which the kubelet expands $(NAME) and $$."""
    return quote_for_yaml(str(value).replace("$", "$$"))


def _render_manifest(template: str, values: Mapping[str, object]) -> str:
    filters: dict[str, Any] = {
        "quote": quote_for_yaml,
        "literal": quote_for_kubelet,
        "base64": _encode_base64,
    }
    return render_template(get_builtin_template(f"k8s/{template}.yaml.j2"), values, filters)


def _encode_base64(value: str | bytes) -> str:
    return base64.b64encode(os.fsencode(value)).decode()


class _Dumper(yaml.SafeDumper):
    """Quotes all but simple identifiers: Kubernetes and PyYAML parse y, 1e3 and 08 differently."""

    def represent_text(self, text: str) -> yaml.Node:
        is_identifier = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_identifier else '"')

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump_yaml(pod: ApiObject) -> str:
    return yaml.dump(pod, Dumper=_Dumper, sort_keys=False, width=sys.maxsize, allow_unicode=True)


def _validate_submission(spec: JobSpec, options: KubernetesOptions) -> None:
    if not options.image:
        raise LaunchpadError(
            "no image was specified", fix="add --image, with one that has PyTorch and launchpad"
        )
    if spec.nodes > MAX_NODES:
        raise LaunchpadError(f"--nodes {spec.nodes} is too many", fix=f"use at most {MAX_NODES}")
    if isinstance(spec.gpus, str):
        raise LaunchpadError("a pod cannot request all GPUs", fix="give a number: --gpus 8")
    arguments = (spec.script, *spec.args, *spec.resume_with, *options.env, *options.volume)
    if invalid := next(
        (argument for argument in arguments if re.search("[\0\ud800-\udfff]", argument)), None
    ):
        raise LaunchpadError(
            f"{redact_arguments([invalid])[0]!a:.200} is not UTF-8 text, as Kubernetes needs",
            fix="put it in a file beside the script",
        )
    if len(json.dumps(arguments)) > MAX_ARGUMENT_BYTES:
        raise LaunchpadError(
            f"the arguments and variables are over the limit of {format_size(MAX_ARGUMENT_BYTES)}",
            fix="put them in a file beside the script",
        )


def _generate_job_name(spec: JobSpec, options: KubernetesOptions) -> str:
    """Return a unique name. It is also the Service name and the prefix of each pod's hostname."""
    base_name = options.job_name or (
        spec.script if spec.module else Path(get_script_argument(spec)).stem
    )
    prefix = re.sub(r"[^a-z0-9]+", "-", base_name.lower()).lstrip("-0123456789")[:36].rstrip("-")
    return f"{prefix or 'job'}-{secrets.token_hex(3)}"


def _build_variables(
    options: KubernetesOptions, env: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables to store in the Job, and those to store in its Secret."""
    # In most images the UID has no home directory or user name. torch needs both for its caches.
    plain_env = {"HOME": "/tmp", "USER": "launchpad"}
    secret_env: dict[str, str] = {}
    for entry in options.env:
        name, has_value, value = entry.partition("=")
        if _RESERVED_VARIABLE.fullmatch(name):
            raise LaunchpadError(f"launchpad sets {name} itself", fix="remove it from --env")
        plain_env.pop(name, None)
        secret_env.pop(name, None)
        if not has_value or REDACTED in value:  # on resume, recorded secrets are redacted
            if name not in env:
                raise LaunchpadError(
                    f"the job takes {name} from this shell, where it is not set",
                    fix=f"export {name}=... first",
                )
            secret_env[name] = env[name]
        else:
            (secret_env if contains_secret([entry]) else plain_env)[name] = value
    return plain_env, secret_env


def _compute_resources(spec: JobSpec, options: KubernetesOptions) -> dict[str, object]:
    gpu_count = int(spec.gpus or 0)
    rank_count = spec.nproc_per_node if isinstance(spec.nproc_per_node, int) else gpu_count or 1
    shm_bytes = options.shm_size or (4 * min(gpu_count, rank_count) or rank_count) * _GB
    limit_bytes = options.memory
    if limit_bytes and not options.shm_size:
        shm_bytes = min(shm_bytes, limit_bytes // 4)
    required_bytes = shm_bytes + rank_count * (spec.ram_per_rank or 0)
    if limit_bytes and limit_bytes <= required_bytes:
        ram = f" and {rank_count} x {format_size(spec.ram_per_rank)}" if spec.ram_per_rank else ""
        raise LaunchpadError(
            f"--memory {format_size(limit_bytes)} must hold /dev/shm "
            f"({format_size(shm_bytes)}){ram}",
            fix="raise --memory, or lower --shm-size",
        )
    if not limit_bytes and spec.ram_per_rank:
        limit_bytes = required_bytes + _LAUNCHER_RAM_BYTES
    devices = {options.gpu_resource: gpu_count} if gpu_count else {}
    for text in options.rdma:
        name, _, count = text.partition("=")
        devices[name] = int(count or 1)
    return {
        "cpus": f"{round(options.cpus or rank_count, 3):g}",
        # Set no default limit: it would kill jobs that succeed under plain torchrun.
        "memory_limit": limit_bytes and _format_quantity(limit_bytes),
        "memory_request": _format_quantity(
            limit_bytes or shm_bytes + rank_count * _MIN_RAM_PER_RANK_BYTES
        ),
        "shm": _format_quantity(shm_bytes),
        "devices": devices,
    }


def _format_quantity(size_bytes: int) -> str:
    return f"{size_bytes // _GB}Gi" if size_bytes % _GB == 0 else f"{-(-size_bytes // _MB)}Mi"


def _build_pod_settings(options: KubernetesOptions) -> dict[str, object]:
    def parse_values(pattern: re.Pattern[str], texts: tuple[str, ...]) -> list[dict[str, Any]]:
        return [match.groupdict() for text in texts if (match := pattern.fullmatch(text))]

    # A pod never starts if two volumes name the same claim, so those mounts share one volume.
    mounts, volumes = parse_values(VOLUME, options.volume), dict[tuple[str, str], str]()
    for mount in mounts:
        source = mount["claim"], mount["host"]
        mount["volume"] = volumes.setdefault(source, f"volume-{len(volumes)}")
    user, _, group = options.run_as.partition(":")
    secret_references = parse_values(SECRET, options.secret)
    paths = [
        os.path.normpath(match["path"]) for match in (*mounts, *secret_references) if match["path"]
    ]
    if duplicate := next((path for path in paths if [*paths, "/dev/shm"].count(path) > 1), None):
        raise LaunchpadError(f"two volumes would be mounted at {duplicate}", fix="move one of them")
    return {
        "mounts": mounts,
        "volumes": volumes,
        "has_tmp": "/tmp" in paths,
        "secret_keys": [secret for secret in secret_references if secret["variable"]],
        "secret_files": [secret for secret in secret_references if secret["path"]],
        "secret_sets": [
            secret for secret in secret_references if secret["name"] and not secret["path"]
        ],
        "selectors": dict(text.split("=") for text in options.node_selector),
        "tolerations": parse_values(TOLERATION, options.toleration),
        "user": int(user),
        "group": int(group or user),
        "grace_s": math.ceil(options.grace_period),
    }


def _get_grace_period_s(pod: ApiObject) -> object:
    return pod.get("terminationGracePeriodSeconds", 30)


def _pack_bundle(layout: PodLayout, is_private: bool) -> Bundle:
    if layout.code_directory is None:
        return Bundle()
    bundle, spec = pack_code(layout.code_directory, is_private=is_private), layout.spec
    is_in_image = spec.module or os.path.isabs(spec.script)
    if not is_in_image and not (spec.no_python and "/" not in spec.script):
        name = os.path.relpath(
            layout.workdir / spec.script, layout.run_directory / WORK_DIRECTORY_NAME
        )
        if name in bundle.withheld:
            raise LaunchpadError(
                f"{name} {bundle.withheld[name]}, so it is not put in the manifests",
                fix="pass a secret with --env or --secret, and read it from the environment; to "
                f"send the file as it is, add `!{name}` to {IGNORE_FILE}",
            )
        if name not in bundle.digests:
            raise LaunchpadError(
                f"{name} is not among the files of {layout.code_directory} that would be sent",
                fix=f"check --code; if the script is hidden or ignored, add `!{name}` to "
                f"{IGNORE_FILE}",
            )
    return bundle


def _serialize_submission(layout: PodLayout, options: KubernetesOptions, patch: ApiObject) -> str:
    """Return the JSON that another machine needs to resume the run from the volume's code."""
    spec = dump_redacted(layout.spec) | {"cwd": "/"}
    recorded_options = dump_redacted(options) | {"workdir": str(layout.workdir)}
    portable = {
        k: v for k, v in recorded_options.items() if k not in ("code", "pod_patch", "context")
    }
    return json.dumps({"spec": spec, "options": portable, "patch": patch})
