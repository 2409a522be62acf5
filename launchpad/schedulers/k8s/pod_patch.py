"""Reads the --pod-patch file, and merges it into a pod spec like `kubectl patch`."""

from pathlib import Path
from typing import Any

import yaml

from launchpad.errors import LaunchpadError
from launchpad.redaction import contains_secret, format_command
from launchpad.schedulers.k8s import CONTAINER_NAME, ApiObject
from launchpad.spec.yaml_depth import exceeds_depth

MAX_BYTES = 64 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

# The merge key of each list that is merged item by item. Other lists are replaced.
_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "volumes", "env"), "name"),
    **dict.fromkeys(("imagePullSecrets", "resourceClaims"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "tolerations": "key",
}
_LISTS_WITH_REPLACED_ITEMS = (
    "volumes",
    "env",
    "volumeMounts",
    "tolerations",
)  # an item of these lists has mutually exclusive fields, so it is replaced, not merged


def read_patch(path: Path) -> ApiObject:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _build_patch_error(path, f"is over the limit of {MAX_BYTES // 1024} KB")
        _check_nesting_depth(path, content)
        patch = _convert_to_json(path, yaml.safe_load(content), 0, [MAX_VALUES])
    except OSError as error:
        raise LaunchpadError(
            f"cannot read --pod-patch {path}: {error.strerror}", fix="check the path"
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise _build_patch_error(
            path, f"is not valid YAML: {' '.join(str(error).split())[:300]}"
        ) from None
    while isinstance(patch, dict) and patch.keys() - {"apiVersion", "kind"} in (
        {"spec"},
        {"template"},
    ):
        patch = patch.get("spec") or patch.get("template")  # as copied from a Pod or a Job
    if not isinstance(patch, dict | None):
        raise _build_patch_error(path, "should hold `key: value` lines")
    _reject_secrets(path, patch)
    return patch or {}


def patch_pod(pod: ApiObject, patch: ApiObject) -> ApiObject:
    merged: ApiObject = _merge_value(pod, patch, "")
    for container in merged.get("containers", []):
        if "image" not in container:
            raise LaunchpadError(
                f"--pod-patch adds a container {container.get('name')!r} that has no image",
                fix=f"the job's container is named {CONTAINER_NAME}",
            )
    if not any(
        container.get("name") == CONTAINER_NAME for container in merged.get("containers", [])
    ):
        raise LaunchpadError("--pod-patch removes the job's container", fix="keep that container")
    return merged


def _merge_value(base: Any, patch: Any, name: str) -> Any:
    if patch is not None and name in _MERGE_KEYS:
        if not isinstance(patch, list) or not all(isinstance(item, dict) for item in patch):
            raise LaunchpadError(
                f"{name} in --pod-patch should be a list of objects",
                fix=f"start each with `- {_MERGE_KEYS[name]}: ...`",
            )
        key = _MERGE_KEYS[name]
        merged = list(base or [])
        indices = {str(item.get(key)): index for index, item in enumerate(merged)}
        for item in patch:
            if (index := indices.get(str(item.get(key)))) is None:
                merged.append(_merge_value(None, item, ""))
            else:
                merged[index] = _merge_value(
                    None if name in _LISTS_WITH_REPLACED_ITEMS else merged[index], item, ""
                )
        return merged
    if isinstance(base, dict) and not isinstance(patch, dict | None):
        raise LaunchpadError(
            f"{name} in --pod-patch should hold `key: value` lines", fix="see `kubectl explain pod`"
        )
    if not isinstance(patch, dict):
        return patch
    base = base if isinstance(base, dict) else {}
    # These maps have user-defined keys, not schema fields.
    has_user_keys = name in (
        "nodeSelector",
        "labels",
        "matchLabels",
        "annotations",
        "volumeAttributes",
    )
    changed = {
        key: _merge_value(base.get(key), value, "" if has_user_keys else key)
        for key, value in patch.items()
    }
    return {key: value for key, value in (base | changed).items() if value is not None}


def _reject_secrets(path: Path, value: Any) -> None:
    """Raise if the patch contains a secret: anyone who can list Jobs can read it."""
    if isinstance(value, dict):
        arguments = [f"{value.get('name')}={value['value']}"] if "value" in value else []
        items = list(value.values())
    elif isinstance(value, list):
        arguments, items = [item for item in value if isinstance(item, str)], value
    else:
        return
    if contains_secret(arguments):
        raise LaunchpadError(
            f"--pod-patch {path} holds a secret, which the Job would show: "
            f"{format_command(arguments):.200}",
            fix="give it with --env, which uses a Secret, or refer to one with valueFrom",
        )
    for item in items:
        _reject_secrets(path, item)


def _check_nesting_depth(path: Path, content: bytes) -> None:
    if exceeds_depth(content, MAX_DEPTH):
        raise _build_patch_error(path, f"nests more than {MAX_DEPTH} levels deep")


def _convert_to_json(path: Path, value: Any, depth: int, remaining_count: list[int]) -> Any:
    """Convert `value` to JSON types. Check the limits again, because YAML aliases expand."""
    remaining_count[0] -= 1
    if depth > MAX_DEPTH or remaining_count[0] < 0:
        raise _build_patch_error(path, f"expands to over {MAX_VALUES} values or {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {
            str(key): _convert_to_json(path, item, depth + 1, remaining_count)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_convert_to_json(path, item, depth + 1, remaining_count) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _build_patch_error(path: Path, problem: str) -> LaunchpadError:
    return LaunchpadError(
        f"--pod-patch {path} {problem}",
        fix="write fields of a pod's spec, such as "
        f"`containers: [{{name: {CONTAINER_NAME}, ...}}]`",
    )
