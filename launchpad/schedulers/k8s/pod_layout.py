"""Chooses the pod's paths for the run directory, code and checkpoints, on persistent volumes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.schedulers.k8s import WORK_DIRECTORY_NAME, ApiObject, get_main_container
from launchpad.schedulers.k8s.options import VOLUME, KubernetesOptions
from launchpad.spec.job import JobSpec
from launchpad.spec.script import find_script_index, get_script_argument, replace_script_argument

_EPHEMERAL_VOLUME_TYPES = {
    *("emptyDir", "ephemeral", "image", "configMap", "secret", "projected", "downwardAPI"),
}
_OUTPUT_OPTION = re.compile(
    r"(?i)(?:--)?[\w.-]*(?:out(?:put)?s?|save|ckpt|checkpoints?|default.root|work)"
    r"(?:[-_.]?(?:dir|path|folder|root))?"
)


@dataclass(frozen=True)
class Mount:
    path: Path
    persistence_problem: str | None
    """Why data written there would not persist, or None if it does."""
    is_scratch: bool


@dataclass(frozen=True)
class PodLayout:
    spec: JobSpec
    """The spec with paths translated to the pod's file system."""
    run_directory: Path
    workdir: Path
    code_directory: Path | None
    """The local directory to send, if any."""
    persistent_paths: list[Path]


def build_pod_layout(
    spec: JobSpec, options: KubernetesOptions, pod: ApiObject, run_id: str
) -> PodLayout:
    mounts = _list_mounts(spec, options, pod)
    code_directory = _find_code_directory(spec, options, mounts)
    run_directory = _select_run_dir(spec, mounts) / run_id
    workdir = Path(options.workdir) if options.workdir else run_directory / WORK_DIRECTORY_NAME
    if code_directory and spec.cwd.is_relative_to(code_directory):
        workdir /= spec.cwd.relative_to(code_directory)

    def translate_path(path: Path) -> Path:
        if _is_provided_by_volume(path, mounts):
            return path
        if code_directory and path.is_relative_to(code_directory):
            return run_directory / WORK_DIRECTORY_NAME / path.relative_to(code_directory)
        is_below_cwd = path.is_relative_to(spec.cwd) and spec.cwd != Path("/")
        return workdir / path.relative_to(spec.cwd) if is_below_cwd else path

    changes: dict[str, object] = {"run_dir": run_directory.parent}
    for name in ("checkpoint_dir", "log_dir", "extra_causes"):
        if path := getattr(spec, name):
            changes[name] = translate_path(_normalize_path(path))
    script, translated_spec = (
        _normalize_path(spec.cwd / get_script_argument(spec)),
        spec.model_copy(update=changes),
    )
    if (
        code_directory
        and not spec.module
        and script.is_file()
        and script.is_relative_to(code_directory)
    ):
        relative = os.path.relpath(
            run_directory / WORK_DIRECTORY_NAME / script.relative_to(code_directory), workdir
        )
        is_program = spec.no_python and not find_script_index(spec)
        translated_spec = replace_script_argument(
            translated_spec, f"./{relative}" if is_program else relative
        )
    _require_persistent_checkpoints(translated_spec, workdir, mounts)
    return PodLayout(
        translated_spec,
        run_directory,
        workdir,
        code_directory,
        [m.path for m in mounts if not m.persistence_problem],
    )


def _normalize_path(path: str | Path) -> Path:
    return Path(os.path.normpath(path))


def _list_mounts(spec: JobSpec, options: KubernetesOptions, pod: ApiObject) -> list[Mount]:
    volume_matches = [match for text in options.volume if (match := VOLUME.fullmatch(text))]
    shared_paths = {
        _normalize_path(match["path"]) for match in volume_matches if match["mode"] == "shared"
    }
    selector = pod.get("nodeSelector") or {}
    is_pinned = spec.nodes == 1 and (pod.get("nodeName") or "kubernetes.io/hostname" in selector)
    volumes = {str(volume.get("name")): volume for volume in pod.get("volumes", [])}
    mounts = []
    for mount in get_main_container(pod).get("volumeMounts", []):
        path, volume = (
            _normalize_path(str(mount.get("mountPath"))),
            volumes.get(str(mount.get("name")), {}),
        )
        kind = next(iter(volume.keys() - {"name"}), "emptyDir")
        source = volume.get(kind)
        problem = None
        if kind in _EPHEMERAL_VOLUME_TYPES:
            problem = f"{path} ({kind}) is deleted with its pod"
        elif mount.get("readOnly") or (isinstance(source, dict) and source.get("readOnly")):
            problem = f"{path} is read-only"
        elif kind == "hostPath" and path not in shared_paths and not is_pinned:
            problem = (
                f"{path} is local to one node, and the next pod may run on another (if all "
                f"nodes mount the same file system there, use --volume DIRECTORY:{path}:shared)"
            )
        mounts.append(Mount(path, problem, kind in ("emptyDir", "ephemeral")))
    return mounts


def _find_mount(path: Path, mounts: list[Mount]) -> Mount | None:
    enclosing_mounts = [
        mount for mount in mounts if _normalize_path(path).is_relative_to(mount.path)
    ]
    return max(enclosing_mounts, key=lambda mount: len(mount.path.parts), default=None)


def _is_provided_by_volume(path: Path, mounts: list[Mount]) -> bool:
    """Return whether `path` is on a mounted volume, and so is not a path on this machine."""
    return bool((mount := _find_mount(path, mounts)) and not mount.is_scratch)


def _find_persistence_problem(path: Path, mounts: list[Mount]) -> str | None:
    mount = _find_mount(path, mounts)
    return mount.persistence_problem if mount else "it is on no volume"


def _find_code_directory(
    spec: JobSpec, options: KubernetesOptions, mounts: list[Mount]
) -> Path | None:
    if options.code and options.workdir:
        raise LaunchpadError(
            "--code sends a working directory, and --workdir names one that exists in the pod",
            fix="give only one",
        )
    if options.code or options.workdir:
        return options.code and _normalize_path(options.code)
    if spec.module:
        top_level_path = spec.cwd / spec.script.partition(".")[0]
        return (
            spec.cwd
            if os.path.isdir(top_level_path) or os.path.isfile(f"{top_level_path}.py")
            else None
        )
    script = _normalize_path(spec.cwd / get_script_argument(spec))
    is_absolute = os.path.isabs(get_script_argument(spec))
    if os.path.isfile(script) and script.is_relative_to(spec.cwd):
        return None if is_absolute and _is_provided_by_volume(script, mounts) else spec.cwd
    if spec.wrap and not is_absolute:  # the command may use cd, or name its script in a string
        return spec.cwd
    if is_absolute or (spec.no_python and "/" not in spec.script):
        return None
    raise LaunchpadError(
        f"{spec.script} is not in {spec.cwd}, the directory that would be sent",
        fix="name the directory to send with --code; if the pod has the script, give its "
        "absolute path there, or --workdir",
    )


def _select_run_dir(spec: JobSpec, mounts: list[Mount]) -> Path:
    # Ignore a run_dir inside the project: launchpad.yaml may set it for local runs.
    if spec.run_dir and (
        _is_provided_by_volume(spec.run_dir, mounts) or spec.cwd not in spec.run_dir.parents
    ):
        if problem := _find_persistence_problem(spec.run_dir, mounts):
            raise LaunchpadError(
                f"the run's record would be lost in --run-dir {spec.run_dir}: {problem}",
                fix="choose a directory on a volume of --volume CLAIM:/PATH",
            )
        return _normalize_path(spec.run_dir)
    if persistent_mount := next((mount for mount in mounts if not mount.persistence_problem), None):
        return persistent_mount.path / "launchpad"
    problems = [
        str(mount.persistence_problem)
        for mount in mounts
        if str(mount.path) not in ("/dev/shm", "/tmp")
    ]
    raise LaunchpadError(
        "the run's record and checkpoints would be lost when a pod is deleted: "
        + ("; ".join(problems[:3]) or "the job has no volume"),
        fix="add --volume CLAIM:/data, with a PersistentVolumeClaim that every pod can write to",
    )


def _require_persistent_checkpoints(spec: JobSpec, workdir: Path, mounts: list[Mount]) -> None:
    fix = "have the script save on a volume of --volume CLAIM:/PATH"
    if spec.checkpoint_dir:
        if problem := _find_persistence_problem(spec.checkpoint_dir, mounts):
            raise LaunchpadError(
                f"checkpoints would be lost in --checkpoint-dir {spec.checkpoint_dir}: {problem}",
                fix=fix,
            )
    elif problem := _find_persistence_problem(workdir, mounts):
        raise LaunchpadError(
            f"checkpoints would be lost in --workdir {workdir}: {problem}",
            fix=f"{fix}, and name that directory with --checkpoint-dir",
        )
    for previous, argument in zip(("", *spec.args), spec.args, strict=False):
        name, _, value = argument.partition("=")
        if os.path.isabs(argument):
            name, value = previous if previous.startswith("--") else "", argument
        if len(name) < 100 and _OUTPUT_OPTION.fullmatch(name) and os.path.isabs(value):
            mount = _find_mount(Path(value), mounts)
            if mount and mount.is_scratch:
                raise LaunchpadError(
                    f"what the script writes to {name} {value} would be lost: "
                    f"{mount.persistence_problem}",
                    fix=fix,
                )
