"""Loads and merges options. Precedence: flags, then PET_* variables, then launchpad.yaml."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from launchpad.errors import LaunchpadError
from launchpad.redaction import get_redactor, redact_arguments
from launchpad.redaction.detector import has_unfilled_placeholder
from launchpad.spec import SCHEDULERS
from launchpad.spec.command_line import (
    ALIASES,
    SCHEDULER_KEY,
    CommandLine,
    format_flag,
    split_command_line,
)
from launchpad.spec.expansion import Expander
from launchpad.spec.job import JobSpec, Options, TorchrunOptions
from launchpad.spec.misplaced_options import reject_misplaced_options
from launchpad.spec.renames import migrate_node_arguments
from launchpad.spec.scheduler_options import SchedulerOptions, get_options_models
from launchpad.text import REDACTED
lazy from launchpad.spec.config_file import read_settings

CONFIG_NAMES = ("launchpad.yaml", "launchpad.yml")
CONFIG_VARIABLE = "LAUNCHPAD_CONFIG"
NOTIFY_VARIABLE = "LAUNCHPAD_NOTIFY"
_EXECUTION_MODE_FIELDS = {"wrap", "module", "no_python", "run_path"}
UNSUPPORTED_WRAP_FIELDS = {
    *("module", "no_python", "run_path", "pass_local_rank", "virtual_local_rank", "start_method"),
    *("log_dir", "redirects", "tee", "logs_specs", "role", "numa_binding", "event_log_handler"),
    "log_line_prefix_template",
}
# The other fields hold paths and validated names, which a resume needs unchanged.
_FREE_TEXT_FIELDS = {"args", "resume_with", "env", "rdzv_id", "rdzv_endpoint"}

Sources = dict[str, tuple[object, str]]  # by field name: the value and its origin


def load_job(arguments: Sequence[str], env: Mapping[str, str] = os.environ) -> JobSpec:
    if _is_submitted_job(env):
        arguments = migrate_node_arguments(arguments)
    command_line = split_command_line(arguments)
    file_sources = _load_config(command_line.profile, env)
    return _build_job_spec(
        command_line,
        _merge_sources(file_sources, command_line.flags, Expander(env), JobSpec.model_fields),
    )


def _is_submitted_job(env: Mapping[str, str]) -> bool:
    """Return whether the command line comes from a stored sbatch script or pod manifest."""
    is_scheduled = bool(env.get("SLURM_JOB_ID") or env.get("LAUNCHPAD_SITE"))
    return is_scheduled and env.get(CONFIG_VARIABLE) == ""


def load_options(
    flags: Mapping[str, object], profile: str | None = None, env: Mapping[str, str] = os.environ
) -> Options:
    sources = _merge_sources(_load_config(profile, env), flags, Expander(env), Options.model_fields)
    return _validate_sources(Options, sources)


def load_submission(
    arguments: Sequence[str], env: Mapping[str, str] = os.environ, command: str = "submit"
) -> tuple[str, JobSpec, SchedulerOptions]:
    """Return the scheduler's name, the job spec, and the options for that scheduler."""
    models = get_options_models()
    command_line = split_command_line(arguments, models.values())
    file_sources = _load_config(command_line.profile, env)
    choices = " or ".join(f"--{SCHEDULER_KEY} {name}" for name in SCHEDULERS)
    if SCHEDULER_KEY not in command_line.flags and SCHEDULER_KEY not in file_sources:
        raise LaunchpadError("no scheduler was named", fix=f"add {choices} before the script")
    value, origin = (
        (command_line.flags[SCHEDULER_KEY], f"--{SCHEDULER_KEY}")
        if SCHEDULER_KEY in command_line.flags
        else file_sources[SCHEDULER_KEY]
    )
    if (scheduler := str(value).strip().lower()) not in models:
        raise LaunchpadError(f"{origin} cannot be {value!r:.200}", fix=f"use {choices}")
    model = models[scheduler]
    fields = JobSpec.model_fields | model.model_fields
    sources = _merge_sources(file_sources, command_line.flags, Expander(env, scheduler), fields)
    if (
        command_line.follows_dashes
        and not _EXECUTION_MODE_FIELDS & sources.keys()
        and _is_command(command_line.script)
    ):
        sources["wrap"] = True, "COMMAND"
    for name in command_line.flags.keys() - {
        SCHEDULER_KEY,
        *Options.model_fields,
        *model.model_fields,
    }:
        raise LaunchpadError(
            f"{format_flag(name)} is not an option for {scheduler}",
            fix="leave it out; if it is the script's, put -- before the script's arguments",
        )
    reject_misplaced_options(command, command_line, model)
    return scheduler, _build_job_spec(command_line, sources), _validate_sources(model, sources)


def apply_overrides[Model: BaseModel](model: Model, flags: Mapping[str, object]) -> Model:
    """Return a copy of `model` with those `flags` applied that are among its fields."""
    explicit_values = model.model_dump(exclude_unset=True)
    sources: Sources = {name: (value, "the record") for name, value in explicit_values.items()}
    sources |= _expand_sources(_convert_flags(flags), Expander(os.environ), is_from_file=False)
    return _validate_sources(type(model), sources)


def dump_redacted(model: BaseModel) -> dict[str, object]:
    """Return the explicitly set options, with secrets redacted, for the run record."""
    explicit_values = model.model_dump(
        mode="json", exclude_unset=True, exclude={"rdzv_conf", "detach"}
    )
    for name in explicit_values.keys() & _FREE_TEXT_FIELDS:
        if isinstance(value := explicit_values[name], list):
            explicit_values[name] = redact_arguments(value)
        elif value is not None:
            explicit_values[name] = redact_arguments([value])[0]
    return explicit_values | ({"cwd": str(model.cwd)} if isinstance(model, JobSpec) else {})


def register_secrets(spec: JobSpec, options: SchedulerOptions | None = None) -> None:
    """Make the job's secret values known to every output of this process."""
    redactor = get_redactor()
    redactor.add_values(spec.notify)
    redactor.add_named_values([spec.rdzv_conf or "", spec.rdzv_endpoint or ""])
    for arguments in ([spec.script, *spec.args], spec.resume_with, getattr(options, "env", ())):
        redactor.add_arguments(arguments)


def _build_job_spec(command_line: CommandLine, sources: Sources) -> JobSpec:
    command: Sources = {
        "script": (command_line.script, "SCRIPT"),
        "args": (command_line.args, "ARGUMENTS"),
    }
    spec = _validate_sources(JobSpec, sources | command)
    if has_unfilled_placeholder(spec.args):
        raise LaunchpadError(
            f"an argument of the script has {REDACTED} in place of a secret",
            fix=f"replace {REDACTED} with the real value",
        )
    if spec.wrap:
        return _build_wrapped_spec(spec, command_line)
    if spec.module and spec.no_python:
        raise LaunchpadError("-m runs Python, and --no-python does not", fix="give only one")
    return spec


def _is_command(argument: str) -> bool:
    """Return whether `argument` is clearly not a Python script: `bash`, `tools/train.sh`."""
    is_program = (
        os.sep not in argument and not argument.endswith(".py") and not os.path.exists(argument)
    )
    return is_program or argument.endswith((".sh", ".bash"))


def _build_wrapped_spec(spec: JobSpec, command_line: CommandLine) -> JobSpec:
    """Reject unsupported options only as flags: launchpad.yaml and PET_* may set them for `run`."""
    for name in sorted(command_line.flags.keys() & UNSUPPORTED_WRAP_FIELDS - {"no_python"}):
        raise LaunchpadError(
            f"{format_flag(name)} is for a job whose ranks launchpad starts, not for a wrapped one",
            fix="leave it out, or give it to the launcher inside the command",
        )
    if re.match(r"[A-Za-z_]\w*=", spec.script):
        name = spec.script.partition("=")[0]
        raise LaunchpadError(
            f"the command begins with a value for {name}, which only a shell would set",
            fix=f"set it before launchpad: {name}=... launchpad wrap -- COMMAND",
        )
    explicit_values = spec.model_dump(exclude_unset=True, exclude=UNSUPPORTED_WRAP_FIELDS)
    return JobSpec.model_construct(**explicit_values, no_python=True)


def _merge_sources(
    file_sources: Sources, flags: Mapping[str, object], expander: Expander, fields: Collection[str]
) -> Sources:
    """Only `fields` are kept, so an unset variable in another scheduler's key is no error."""
    env, flag_sources = expander.env, _convert_flags(flags)
    overrides = _read_pet_variables(env)
    if env.get(NOTIFY_VARIABLE, "").strip():
        overrides["notify"] = env[NOTIFY_VARIABLE], NOTIFY_VARIABLE
    replaced = {*overrides, *(k for k, (v, _) in flag_sources.items() if not isinstance(v, list))}
    effective_sources = {k: v for k, v in file_sources.items() if k in fields and k not in replaced}
    sources = _expand_sources(effective_sources, expander, is_from_file=True)
    sources |= _expand_sources(overrides, expander, is_from_file=False)
    for name, (value, origin) in _expand_sources(
        flag_sources, expander, is_from_file=False
    ).items():
        if isinstance(value, list) and name in sources:
            base_value, base_origin = sources[name]
            value = [*(base_value if isinstance(base_value, list) else [base_value]), *value]
            origin = f"{origin} or {base_origin}"
        sources[name] = value, origin
    return sources


def _convert_flags(flags: Mapping[str, object]) -> Sources:
    return {name: (value, format_flag(name)) for name, value in flags.items() if value is not None}


def _expand_sources(sources: Sources, expander: Expander, *, is_from_file: bool) -> Sources:
    expanded: Sources = {}
    for name, (value, origin) in sources.items():
        try:
            expanded[name] = expander.expand_value(name, value, is_from_file=is_from_file), origin
        except ValueError as error:
            raise LaunchpadError(f"cannot expand {origin}", fix=str(error)) from None
    return expanded


def _validate_sources[Model: BaseModel](model: type[Model], sources: Sources) -> Model:
    explicit_values = {
        name: value for name, (value, _) in sources.items() if name in model.model_fields
    }
    try:
        return model.model_validate(explicit_values)
    except ValidationError as error:
        first_error = error.errors()[0]
        name, *item_location = first_error["loc"]
        value, origin = sources[str(name)]
        if isinstance(value, list) and item_location and isinstance(item_location[0], int):
            value = value[item_location[0]]
        redacted_value = redact_arguments([value])[0] if isinstance(value, str) else value
        fix = (
            first_error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        )
        raise LaunchpadError(f"{origin} cannot be {redacted_value!r:.200}", fix=fix) from None


def _read_pet_variables(env: Mapping[str, str]) -> Sources:
    variables = {name: f"PET_{name.upper()}" for name in (*TorchrunOptions.model_fields, "nnodes")}
    return {
        ALIASES.get(name, name): (env[variable], variable)
        for name, variable in variables.items()
        if env.get(variable)
    }


def find_config(env: Mapping[str, str] = os.environ, directory: Path = Path()) -> Path | None:
    if (explicit_path := env.get(CONFIG_VARIABLE)) is not None:
        return Path(os.path.expanduser(explicit_path)).absolute() if explicit_path else None
    paths = [
        (directory / name).absolute() for name in CONFIG_NAMES if os.path.lexists(directory / name)
    ]
    if len(paths) > 1:
        raise LaunchpadError(f"both {' and '.join(CONFIG_NAMES)} are here", fix="keep only one")
    return paths[0] if paths else None


def is_config(path: Path) -> bool:
    """A config file may contain notification URLs, so code snapshots exclude it."""
    explicit_path = os.environ.get(CONFIG_VARIABLE)
    if explicit_path and path.name == os.path.basename(explicit_path):
        return path.resolve() == Path(os.path.expanduser(explicit_path)).resolve()
    return path.name in CONFIG_NAMES


def find_notify_urls(spec: JobSpec, env: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Return the URLs that LAUNCHPAD_NOTIFY or launchpad.yaml now sets for a recorded job."""
    sources: Sources = {}
    if env.get(NOTIFY_VARIABLE, "").strip():
        sources["notify"] = env[NOTIFY_VARIABLE], NOTIFY_VARIABLE
    elif spec.notify and (path := find_config(env, spec.cwd)):
        sources = {k: v for k, v in _read_config_file(path, spec.profile).items() if k == "notify"}
    return _validate_sources(Options, sources).notify


def _load_config(profile: str | None, env: Mapping[str, str]) -> Sources:
    if env.get(CONFIG_VARIABLE) == "" and profile is None:  # a submitted job has only flags
        return {}
    profile = profile or env.get("LAUNCHPAD_PROFILE") or None
    path = find_config(env)
    if path is None and profile is not None:
        raise LaunchpadError(
            f"profile {profile!r} was requested, but {Path.cwd()} has no launchpad.yaml",
            fix=f"run from the directory that has the file, or name it in {CONFIG_VARIABLE}",
        )
    profile_source: Sources = {"profile": (profile, "--profile")} if profile else {}
    return _read_config_file(path, profile) | profile_source if path else {}


def _read_config_file(path: Path, profile: str | None) -> Sources:
    return {
        name: (setting.value, setting.origin)
        for name, setting in read_settings(path, profile, _list_config_keys()).items()
        if setting.value is not None
    }


def _list_config_keys() -> Collection[str]:
    """One file serves `run` and both schedulers; each ignores the keys of the others."""
    scheduler_keys = (
        name for model in get_options_models().values() for name in model.model_fields
    )
    return [*Options.model_fields, *ALIASES, SCHEDULER_KEY, *scheduler_keys]
