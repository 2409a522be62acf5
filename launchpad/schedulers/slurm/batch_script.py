"""Renders the sbatch script from a `JobSpec` and `SlurmOptions`, without contacting Slurm."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launchpad.code_snapshot.project import find_project
from launchpad.errors import LaunchpadError
from launchpad.redaction import contains_secret, redact_text, text_contains_secret
from launchpad.schedulers.node_command import build_node_command
from launchpad.schedulers.slurm.allocation import SRUN_ARGUMENTS, get_launchpad_command
from launchpad.schedulers.slurm.options import SlurmOptions
from launchpad.spec.job import JobSpec
from launchpad.spec.script import get_script_argument
from launchpad.templating import get_builtin_template, render_template
from launchpad.text import REDACTED

CPUS_PER_GPU = 4
_LINE_WIDTH = 96
_SHORT_OPTIONS = {
    "A": "account",
    "a": "array",
    "C": "constraint",
    "c": "cpus-per-task",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "k": "no-kill",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "W": "wait",
    "x": "exclude",
}
# Options that reach `SlurmJobEnvironment` in a variable. Queued jobs depend on these names.
_OPTION_VARIABLES = {
    "bad_node_expiry": "LAUNCHPAD_BAD_NODE_EXPIRY",
    "signal_lead_time": "LAUNCHPAD_SAVE_TIME",
}
_ONE_TASK_FIX = "launchpad runs one task on each node, which starts the ranks: use --gpus"
_UNSUPPORTED_DIRECTIVES = {
    "array": "its tasks would share one run: use `launchpad run` in a script of your own",
    "no-kill": "with it, Slurm does not requeue a job whose node has died",
    "nodes": "use launchpad's own --nodes",
    "no-requeue": "use launchpad's own --no-requeue",
    "exclude": "use launchpad's own --exclude",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), _ONE_TASK_FIX),
    **dict.fromkeys(("wrap", "wait", "test-only"), "use `launchpad render`, and sbatch itself"),
}
# Maps a user-supplied directive to the generated directive that it replaces.
_REPLACED_DIRECTIVES = {
    **dict.fromkeys(("gpus", "gpus-per-task", "gpus-per-socket"), "gpus-per-node"),
    **dict.fromkeys(("mem-per-cpu", "mem-per-gpu"), "mem"),
    "cpus-per-gpu": "cpus-per-task",
}


@dataclass(frozen=True)
class BatchScript:
    text: str
    secrets: dict[str, str]  # for sbatch's environment
    directives: dict[str, str | None]  # by long name, including user-supplied lines


def quote_for_bash(argument: object) -> str:
    text = str(argument)
    if "\0" in text:
        raise LaunchpadError(f"{text!r:.100} contains a NUL character", fix="remove it")
    if not re.search(r"[^ -~]|[$`\\'~]", text):
        return shlex.quote(text)
    # In $'...' nothing expands, and line breaks and non-printable bytes can be escaped.
    escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t"}
    parts = (
        escapes.get(c) or (c if " " <= c <= "~" or c.isalnum() else _escape_bytes(c)) for c in text
    )
    return f"$'{''.join(parts)}'"


def _escape_bytes(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def quote_for_sbatch(argument: object) -> str:
    """An #SBATCH line is not shell syntax: nothing expands, and `\\` escapes even in quotes."""
    text = str(argument)
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def escape_output_path(path: Path) -> str:
    """Escape `path` for `sbatch --output`, where a backslash disables all % patterns."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def format_bash_command(arguments: Sequence[str]) -> str:
    """Quote `arguments` and wrap them into lines, for a command that is indented by two spaces."""
    lines = [""]
    for argument in map(quote_for_bash, arguments):
        if lines[-1] and len(lines[-1]) + len(argument) + 5 > _LINE_WIDTH:
            lines.append("")
        lines[-1] += " " * bool(lines[-1]) + argument
    return " \\\n    ".join(lines)


def build_batch_script(
    spec: JobSpec, options: SlurmOptions, bad_nodes: Sequence[str] = ()
) -> BatchScript:
    _reject_secrets(options)
    user_directives = _parse_directives(options.sbatch)
    generated_directives = _build_directives(spec, options, bad_nodes, user_directives)
    command = build_node_command(spec)
    variables, secrets = _build_variables(options)
    cpus = (generated_directives | user_directives).get("cpus-per-task")
    srun = ["srun", *SRUN_ARGUMENTS, *([f"--cpus-per-task={cpus}"] if cpus else []), *options.srun]
    container = _build_container_arguments(spec, options)
    values = {
        "directives": [
            *(
                f"--{name}" if v is None else f"--{name}={quote_for_sbatch(v)}"
                for name, v in generated_directives.items()
            ),
            *options.sbatch,
        ],
        "cwd": spec.cwd,
        "modules": [name for names in options.modules for name in re.findall(r"[^\s,]+", names)],
        "setup": options.setup,
        "variables": variables,
        "secrets": sorted(secrets | command.secret_env),
        "batch": [
            *get_launchpad_command(),
            "batch",
            *[f"--run-dir={spec.run_dir}"] * bool(spec.run_dir),
        ],
        "srun": srun,
        "container": container,
        "run": [
            *(["launchpad"] if container else get_launchpad_command()),
            "run",
            *command.options,
        ],
        "command": command.command,
        "nodes": spec.nodes,
        "gpus": spec.gpus,
        "options": options.model_dump(exclude={"env"}),
    }
    filters = {"bash": quote_for_bash, "sbatch": quote_for_sbatch, "words": format_bash_command}
    text = render_template(
        options.template or get_builtin_template("slurm.sbatch"), values, filters
    )
    if not text.startswith("#!"):
        raise LaunchpadError(
            f"{options.template} does not render a script: its first line lacks #!",
            fix='begin it with #!/bin/bash, or with {% extends "launchpad/slurm.sbatch" %}',
        )
    lines = re.findall(r"(?m)^#SBATCH[ \t]+(.*)", text)
    return BatchScript(
        text, secrets | command.secret_env, _parse_directives(lines, reject_unsupported=False)
    )


def _parse_directives(
    lines: Sequence[str], reject_unsupported: bool = True
) -> dict[str, str | None]:
    directives: dict[str, str | None] = {}
    for line in lines:
        try:
            arguments, name = shlex.split(line, comments=True), ""
        except ValueError as error:
            raise LaunchpadError(
                f"sbatch cannot read the line {line!r:.200}: {str(error).lower()}",
                fix="""quote a value as sbatch does: --sbatch='--comment="two words"'""",
            ) from None
        for argument in arguments:
            if argument.startswith("--"):
                name, equals, value = argument[2:].partition("=")
                directives[name] = value if equals else None
            elif re.match("-[A-Za-z]", argument):
                name = _SHORT_OPTIONS.get(argument[1], argument[1])
                directives[name] = argument[2:] or None
            else:
                directives[name] = argument
            if reject_unsupported and name in _UNSUPPORTED_DIRECTIVES:
                raise LaunchpadError(
                    f"--sbatch cannot be {line!r:.200}", fix=_UNSUPPORTED_DIRECTIVES[name]
                )
    return directives


def _build_directives(
    spec: JobSpec,
    options: SlurmOptions,
    bad_nodes: Sequence[str],
    user_directives: dict[str, str | None],
) -> dict[str, str | None]:
    if spec.gpus == "all" and not any(
        name.startswith(("gpus", "gres")) for name in user_directives
    ):
        raise LaunchpadError("Slurm requires a number of GPUs", fix="write --gpus 8")
    if options.gpu_type and not isinstance(spec.gpus, int):
        raise LaunchpadError("--gpu-type needs a number of GPUs", fix="add --gpus N")
    is_set = "signal_lead_time" in options.model_fields_set
    if is_set and options.time and options.signal_lead_time >= options.time:
        raise LaunchpadError("--signal-lead-time must be shorter than --time", fix="shorten it")
    gpu_count = spec.gpus if isinstance(spec.gpus, int) else 0
    rank_count = spec.nproc_per_node or gpu_count or 1
    cpu_count = (
        max(gpu_count * CPUS_PER_GPU, rank_count)
        if isinstance(rank_count, int)
        else gpu_count * CPUS_PER_GPU
    )
    name = spec.script.rpartition(".")[2] if spec.module else Path(get_script_argument(spec)).stem
    values = {
        "job-name": options.job_name or re.sub(r"[^\w.+-]+", "_", name, flags=re.ASCII)[:64],
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "constraint": options.constraint,
        "nodes": spec.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpu_count
        and f"{options.gpu_type}:" * bool(options.gpu_type) + str(gpu_count),
        "cpus-per-task": options.cpus or (None if "exclusive" in user_directives else cpu_count),
        "mem": options.memory and _format_slurm_size(options.memory),
        "time": options.time and _format_slurm_time(options.time),
        "exclude": ",".join(filter(None, [options.exclude, *bad_nodes])),
        "open-mode": "append",  # otherwise a requeue truncates the output file
    }
    generated_directives: dict[str, str | None] = {
        name: str(value) for name, value in values.items() if value
    }
    generated_directives["requeue" if options.requeue else "no-requeue"] = None
    replaced = {*user_directives, *(_REPLACED_DIRECTIVES.get(name) for name in user_directives)}
    if "gpu" in (user_directives.get("gres") or ""):
        replaced.add("gpus-per-node")
    return {name: value for name, value in generated_directives.items() if name not in replaced}


def _format_slurm_size(size_bytes: int) -> str:
    megabytes = -(-size_bytes // 1024**2)
    return f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G"


def _format_slurm_time(seconds: int) -> str:
    days, minutes = divmod(-(-seconds // 60), 24 * 60)
    return f"{days}-" * bool(days) + f"{minutes // 60:02}:{minutes % 60:02}:00"


def _build_variables(options: SlurmOptions) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that the script exports, and those that contain secrets."""
    variables = {"LAUNCHPAD_CONFIG": "", "LAUNCHPAD_REQUEUE": str(int(options.requeue))}
    for name in sorted(options.model_fields_set & _OPTION_VARIABLES.keys()):
        variables[_OPTION_VARIABLES[name]] = f"{getattr(options, name):.0f}s"
    secrets: dict[str, str] = {}
    for name, value in dict(pair.split("=", 1) for pair in options.env).items():
        (secrets if contains_secret([f"{name}={value}"]) else variables)[name] = value
    return variables, secrets


def _reject_secrets(options: SlurmOptions) -> None:
    """Raise if an option contains a secret. All except --env are written to the script verbatim."""
    values = options.model_dump(exclude={"env"}) | {"srun": " ".join(options.srun)}
    for value in values.values():
        for line in value if isinstance(value, tuple) else [value]:
            if not isinstance(line, str) or not text_contains_secret(line):
                continue
            redacted = redact_text(line)
            raise LaunchpadError(
                f"{redacted!r:.200} holds a secret ({REDACTED}), which the script would show",
                fix="export it before you submit, or give it with --env: neither is stored",
            )


def _build_container_arguments(spec: JobSpec, options: SlurmOptions) -> list[str]:
    """Return the arguments between srun's own options and `launchpad run`."""
    if options.container and options.apptainer:
        raise LaunchpadError("--container and --apptainer both name an image", fix="give only one")
    if not (options.container or options.apptainer):
        if options.container_mounts:
            raise LaunchpadError("--container-mounts needs an image", fix="add --container IMAGE")
        return []
    required_paths = sorted(
        filter(None, {spec.cwd, find_project(spec), spec.run_dir, spec.checkpoint_dir})
    )
    directories = [
        path
        for path in required_paths
        if not any(other in path.parents for other in required_paths)
    ]
    for directory in directories:
        if re.search(r"[:,\\\n]", str(directory)):
            raise LaunchpadError(
                f"{str(directory)!r} cannot be mounted in a container",
                fix="use a path with no colon, comma, backslash or line break",
            )
    user_mounts = [mount for mounts in options.container_mounts for mount in mounts.split(",")]
    mounts = ",".join(m if ":" in m else f"{m}:{m}" for m in (*map(str, directories), *user_mounts))
    if options.container:
        return [
            f"--container-image={options.container}",
            f"--container-mounts={mounts}",
            f"--container-workdir={spec.cwd}",
        ]
    gpus = ["--nv"] if spec.gpus else []
    return [
        "apptainer",
        "exec",
        *gpus,
        "--bind",
        mounts,
        "--pwd",
        str(spec.cwd),
        str(options.apptainer),
    ]
