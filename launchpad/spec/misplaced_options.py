"""Rejects a scheduler option that appears among the script's arguments without a `--`."""

import shlex
from collections.abc import Sequence

from pydantic import ValidationError

from launchpad.errors import LaunchpadError
from launchpad.spec.command_line import SBATCH_FLAGS, CommandLine, list_flags
from launchpad.spec.job import Options
from launchpad.spec.scheduler_options import SchedulerOptions

_RESOURCE_FIELDS = {"gpus", "nodes", "nproc_per_node"}


def reject_misplaced_options(
    command: str, command_line: CommandLine, model: type[SchedulerOptions]
) -> None:
    """`command` is `submit` or `render`. The error suggests a command for each interpretation."""
    if command_line.args_follow_dashes:
        return
    args = command_line.args
    end = args.index("--") if "--" in args else len(args)
    misplaced_flags, moved_options, script_args, index = [], [], [], 0
    while index < end:
        if match := _match_option(args[index : min(index + 2, end)], command_line, model):
            misplaced_flags.append(args[index].partition("=")[0])
            moved_options += match[0]
        else:
            script_args.append(args[index])
        index += match[1] if match else 1
    if not misplaced_flags:
        return
    prefix = ["launchpad", command, *command_line.option_arguments]
    script_args += args[end + 1 :]
    for_scheduler = [*prefix, *moved_options, command_line.script]
    for_scheduler += ["--", *script_args] if script_args else []
    for_script = [*prefix, command_line.script, "--", *args[:end], *args[end + 1 :]]
    raise LaunchpadError(
        f"{', '.join(dict.fromkeys(misplaced_flags))} among the script's arguments could be for "
        "the scheduler or for the script",
        fix=f"for the scheduler, run\n    {shlex.join(for_scheduler)}\n"
        f"  for the script, run\n    {shlex.join(for_script)}",
    )


def _match_option(
    arguments: Sequence[str], command_line: CommandLine, model: type[SchedulerOptions]
) -> tuple[list[str], int] | None:
    """Return launchpad's spelling of the option at `arguments[0]`, and its argument count."""
    text, equals, value = arguments[0].partition("=")
    if not text.startswith("--"):
        return None
    flag = list_flags(Options.model_fields | model.model_fields).get(text)
    is_switch = flag.switch_value is not None if flag else text == "--exclusive"
    count = 1 if equals or is_switch or "".join(arguments[1:]).startswith("-") else len(arguments)
    value = arguments[1] if count == 2 else value
    if text in SBATCH_FLAGS and "sbatch" in model.model_fields:
        return [SBATCH_FLAGS[text] + f"={value}" * bool(value)], count
    if flag is None:
        return None
    if flag.name in model.only_before_script:  # `--env CartPole` cannot be meant for launchpad
        is_misplaced = _is_valid(model, flag.name, flag.switch_value if is_switch else value)
    elif flag.name in _RESOURCE_FIELDS:  # `--gpus 8 train.py --gpus 8` gives it to both
        is_misplaced = flag.name not in command_line.flags
    else:
        is_misplaced = flag.name in model.model_fields
    return (list(arguments[:count]), count) if is_misplaced else None


def _is_valid(model: type[SchedulerOptions], name: str, value: object) -> bool:
    try:
        model.model_validate({name: value})
    except ValidationError:
        return False
    return True
