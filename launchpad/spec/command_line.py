"""Splits a command line into launchpad's options, the script, and the script's arguments."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from launchpad.errors import LaunchpadError
from launchpad.spec.job import Options, TorchrunOptions
from launchpad.spec.renames import RENAMED_OPTIONS, map_renamed_flags
from launchpad.spec.scheduler_options import REPEATABLE, SchedulerOptions

ALIASES = {"nnodes": "nodes", "mem": "memory"}
SBATCH_FLAGS = {"--cpus-per-task": "--cpus", "--gpus-per-node": "--gpus"} | {
    flag: f"--sbatch={flag}"
    for flag in (
        *("--gres", "--gpus-per-task", "--cpus-per-gpu", "--mem-per-cpu", "--mem-per-gpu"),
        *("--exclusive", "--nodelist", "--reservation", "--dependency", "--time-min"),
        *("--mail-user", "--mail-type"),
    )
}
"""launchpad's spelling of sbatch's common options."""
SCHEDULER_KEY = "on"
_SHORT_FLAGS = {"-m": "module", "-r": "redirects", "-t": "tee"}
_PROFILE = "profile"
# Training scripts often define these options too, so after the script they are passed to it.
_ONLY_BEFORE_SCRIPT = {*_SHORT_FLAGS.values(), _PROFILE, "log_dir", "role", "run_path", "wrap"}


@dataclass(frozen=True)
class CommandLine:
    flags: dict[str, object]  # by field name, not yet validated
    profile: str | None
    script: str
    args: tuple[str, ...]
    follows_dashes: bool  # `--` preceded the script
    args_follow_dashes: bool  # `--` preceded the script or its arguments
    option_arguments: tuple[str, ...]  # the arguments that `flags` and `profile` came from


@dataclass(frozen=True)
class Flag:
    name: str
    switch_value: bool | None = None  # None if it takes a value
    is_repeatable: bool = False
    renamed_to: str | None = None  # the flag that replaces this one


def format_flag(name: str, field: FieldInfo | None = None) -> str:
    """Return the flag that overrides the default of the field `name`."""
    field = field or Options.model_fields.get(name)
    negation = "no-" if field and field.default is True else ""
    return f"--{negation}{name.replace('_', '-')}"


def list_flags(fields: Mapping[str, FieldInfo]) -> dict[str, Flag]:
    known_flags = {f"--{_PROFILE}": Flag(_PROFILE)}
    for name, field in fields.items():
        dashed, is_switch = name.replace("_", "-"), field.annotation is bool
        known_flags[f"--{dashed}"] = Flag(name, is_switch or None, REPEATABLE in field.metadata)
        if name in TorchrunOptions.model_fields:
            known_flags[f"--{name}"] = known_flags[f"--{dashed}"]
        elif is_switch:
            known_flags[f"--no-{dashed}"] = Flag(name, False)
    short_flags = {flag: known_flags[f"--{name}"] for flag, name in _SHORT_FLAGS.items()}
    aliases = {
        f"--{alias}": known_flags[f"--{name}"] for alias, name in ALIASES.items() if name in fields
    }
    return known_flags | short_flags | aliases


def _list_renamed_flags(field_names: Collection[str]) -> dict[str, Flag]:
    """Only for `field_names`: for `run`, a scheduler's old flag is an argument of the script."""
    return {
        old_flag: Flag(old_name, renamed_to=new_flag)
        for old_name, renamed in RENAMED_OPTIONS.items()
        if renamed.new_name in field_names
        for old_flag, new_flag in map_renamed_flags(old_name, renamed).items()
    }


def split_command_line(
    arguments: Sequence[str], scheduler_models: Iterable[type[SchedulerOptions]] = ()
) -> CommandLine:
    """With `scheduler_models`, their options and --on are parsed too."""
    known_flags, only_before_script = list_flags(Options.model_fields), set(_ONLY_BEFORE_SCRIPT)
    only_before_script |= {
        name for name, renamed in RENAMED_OPTIONS.items() if renamed.only_before_script
    }
    for model in scheduler_models:
        known_flags |= list_flags(Options.model_fields | model.model_fields) | {
            f"--{SCHEDULER_KEY}": Flag(SCHEDULER_KEY)
        }
        only_before_script |= model.only_before_script
    known_flags |= _list_renamed_flags({flag.name for flag in known_flags.values()})
    flags, remaining = _parse_flags(list(arguments), known_flags, before_script=True)
    option_arguments = list(arguments[: len(arguments) - len(remaining)])
    if follows_dashes := remaining[:1] == ["--"]:
        remaining, are_options_complete = remaining[1:], True
    elif remaining and remaining[0].startswith("-"):
        raise _create_unknown_flag_error(remaining[0].partition("=")[0], known_flags)
    else:
        are_options_complete = bool(
            flags.keys() - {SCHEDULER_KEY}
        )  # `submit --on slurm` is one command
    if (not remaining or not remaining[0]) and flags.get("wrap"):
        raise LaunchpadError("no command was given", fix="launchpad wrap -- bash train.sh")
    if not remaining or not remaining[0]:
        raise LaunchpadError("no script was given", fix="launchpad run train.py --gpus 4")
    script, *args = remaining
    if not are_options_complete:
        allowed_flags = {
            text: flag for text, flag in known_flags.items() if flag.name not in only_before_script
        }
        trailing_flags, args = _parse_flags(args, allowed_flags, before_script=False)
        flags |= trailing_flags
        option_arguments += remaining[1 : len(remaining) - len(args)]
    # torchrun also drops a `--` that directly follows the script.
    has_separator = args[:1] == ["--"] and not follows_dashes and not flags.get("wrap")
    args = args[1:] if has_separator else args
    profile = str(flags.pop(_PROFILE)) if _PROFILE in flags else None
    return CommandLine(
        flags,
        profile,
        script,
        tuple(args),
        follows_dashes,
        follows_dashes or has_separator,
        tuple(option_arguments),
    )


def _parse_flags(
    arguments: list[str], known_flags: dict[str, Flag], *, before_script: bool
) -> tuple[dict[str, object], list[str]]:
    flags: dict[str, object] = {}
    repeated_values: dict[str, list[str]] = {}
    index = 0
    while index < len(arguments):
        text, equals, value = arguments[index].partition("=")
        if before_script and text[:2] in ("-r", "-t") and text[2:3].isdigit():
            text, equals, value = text[:2], "=", text[2:]
        if text not in known_flags:
            break
        flag = known_flags[text]
        if flag.renamed_to:
            raise LaunchpadError(
                f"{text} was renamed to {flag.renamed_to}", fix=f"write {flag.renamed_to}"
            )
        index += 1
        if flag.switch_value is not None:
            if equals:
                raise LaunchpadError(f"{text} takes no value", fix=f"write {text} alone")
            flags[flag.name] = flag.switch_value
            continue
        if not equals:
            if (
                index == len(arguments)
                or arguments[index] == "--"
                or arguments[index] in known_flags
            ):
                raise LaunchpadError(f"{text} needs a value", fix=f"write {text}=VALUE")
            value = arguments[index]
            index += 1
        if text == "--mem" and value.isdecimal():  # for sbatch, 0 means all of a node's memory
            flag, value = (
                (flag, f"{value}M") if int(value[:20]) else (known_flags["--sbatch"], "--mem=0")
            )
        if flag.is_repeatable:
            repeated_values.setdefault(flag.name, []).append(value)
        else:
            flags[flag.name] = value
    return {**flags, **repeated_values}, arguments[index:]


def _create_unknown_flag_error(flag: str, known_flags: dict[str, Flag]) -> LaunchpadError:
    if flag in ("--use-env", "--use_env"):
        return LaunchpadError(f"{flag} is not needed", fix="leave it out: LOCAL_RANK is always set")
    if flag == f"--{SCHEDULER_KEY}":
        return LaunchpadError(f"{flag} is not an option of run", fix=f"launchpad submit {flag} ...")
    if flag in ("--print-completion", "--print_completion"):
        return LaunchpadError(f"{flag} is for torchrun itself", fix="launchpad completion --help")
    if flag in SBATCH_FLAGS and "--sbatch" in known_flags:
        return LaunchpadError(
            f"{flag} is not an option of launchpad", fix=f"write {SBATCH_FLAGS[flag]} in its place"
        )
    current_flags = [name for name in known_flags if not known_flags[name].renamed_to]
    suggestions = [name for name in current_flags if len(flag) > 3 and name.startswith(flag)]
    suggestions = suggestions or difflib.get_close_matches(
        flag[:100], current_flags, n=1, cutoff=0.75
    )
    return LaunchpadError(
        f"{flag} is not an option of launchpad",
        fix=f"did you mean {suggestions[0]}?"
        if suggestions
        else "put the script's options after the script",
    )
