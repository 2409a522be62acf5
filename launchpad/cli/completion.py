"""Computes shell completions for a partial command line.

Typer's own completion offers no files, and cannot tell whether an option after the script belongs
to launchpad or to the script.
"""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from launchpad.cli.run import ScriptCommand, build_option_rows
from launchpad.errors import LaunchpadError
from launchpad.record.lookup import is_started_in_cwd, iterate_known_runs
from launchpad.spec import SCHEDULERS
lazy from launchpad.spec.command_line import split_command_line
lazy from launchpad.spec.config_file import list_profile_names
lazy from launchpad.spec.job import Options
lazy from launchpad.spec.load import find_config
lazy from launchpad.spec.scheduler_options import get_options_models

SHELLS = ("bash", "zsh", "fish")

_MAX_RUNS = 50
_SHELL_SAFE = re.compile(r"[\w.=-]+")  # needs no quoting in any shell
_PATH_KIND_BY_METAVAR = {"DIR": "folders", "PATH": "files", "FILE": "files"}


@dataclass(frozen=True)
class Completion:
    candidates: Mapping[str, str] = field(default_factory=dict)  # each with its description
    # What the shell completes if no candidate matches: `files`, `folders` or `none`. Installed
    # completion scripts compare against these values.
    path_kind: str = "none"


@dataclass(frozen=True)
class _Option:
    metavar: str  # empty for a switch
    help: str


def complete_line(root: Any, line: str) -> str:
    """Complete `line`, which ends at the cursor.

    Return the path kind on the first row, then one tab-separated candidate and help text per row.
    """
    *tokens, current_token = _split_line(line)
    flag, equals, value = current_token.partition("=")
    prefix = ""
    if equals and flag.startswith("--"):
        tokens, prefix, current_token = [*tokens, flag], f"{flag}=", value
    completion = _complete_arguments(root, tokens[1:], current_token) if tokens else Completion()
    rows = [
        f"{prefix}{candidate}\t{help}"
        for candidate, help in completion.candidates.items()
        if candidate.startswith(current_token) and _SHELL_SAFE.fullmatch(candidate)
    ]
    return "\n".join(["none" if rows else completion.path_kind, *rows])


def _split_line(line: str) -> list[str]:
    """The last token is the one being completed. It may be empty, or have an open quote."""
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            *tokens, current_token = shlex.split(f"{line}_{closing}")
            return [*tokens, current_token[:-1]]
    return [""]


def _complete_arguments(root: Any, tokens: list[str], current_token: str) -> Completion:
    commands = {name: command for name, command in root.commands.items() if not command.hidden}
    if not tokens and current_token.startswith("-"):
        return _complete_flags(_get_declared_options(root))
    if not tokens:
        return Completion(
            {name: command.get_short_help_str(70) for name, command in commands.items()}
        )
    name, *tokens = tokens
    if name not in commands:
        return Completion()
    if isinstance(commands[name], ScriptCommand):
        return _complete_job_arguments(name, commands[name], tokens, current_token)
    if "--" in tokens:
        return Completion(path_kind="files")
    options = _get_declared_options(commands[name])
    if tokens and tokens[-1] in options and options[tokens[-1]].metavar:
        return _complete_value(tokens[-1], options[tokens[-1]], current_token)
    if current_token.startswith("-"):
        return _complete_flags(options)
    arguments = {p.name for p in commands[name].params if p.param_type_name == "argument"}
    if arguments & {"run", "runs"}:
        return Completion(_list_run_ids(current_token), "folders")
    if "shell" in arguments:
        return Completion(dict.fromkeys(SHELLS, ""))
    return Completion(path_kind="files" if arguments else "none")


def _get_declared_options(command: Any) -> dict[str, _Option]:
    options = {
        flag: _Option("" if param.is_flag else param.metavar or "VALUE", param.help or "")
        for param in command.params
        if param.param_type_name == "option" and not param.hidden
        for flag in param.opts
    }
    return options | {"--help": _Option("", "Show the options, and examples.")}


def _complete_job_arguments(
    name: str, command: ScriptCommand, tokens: list[str], current_token: str
) -> Completion:
    may_follow_a_flag = tokens and tokens[-1].startswith("-")
    if "--" in tokens or not (current_token.startswith("-") or may_follow_a_flag):
        return Completion(path_kind="files")
    excluded = command.get_excluded_options()
    fields = {key: value for key, value in Options.model_fields.items() if key not in excluded}
    rows, models = [("--profile NAME", "A profile of launchpad.yaml.")], {}
    if name in ("submit", "render"):
        models = get_options_models()
        scheduler_names = re.findall(r"--on[ =](\w+)", " ".join(tokens))
        for scheduler in [name for name in scheduler_names[-1:] if name in models] or models:
            fields |= models[scheduler].model_fields
        rows.append(("--on NAME", "The scheduler."))
    options = {
        usage.partition(" ")[0]: _Option(usage.partition(" ")[2], help)
        for usage, help in (*build_option_rows(fields), *rows)
    }

    def is_launchpad_flag(flag: str, preceding_tokens: list[str]) -> bool:
        """Parse a test command, to check that launchpad would not pass `flag` to the script."""
        test_argument = f"{flag}=_" if options[flag].metavar else flag
        with suppress(LaunchpadError):
            args = split_command_line([*preceding_tokens, test_argument, "_"], models.values()).args
            return args[-2:] != (test_argument, "_")
        return False

    if tokens and tokens[-1] in options and options[tokens[-1]].metavar:
        if is_launchpad_flag(tokens[-1], tokens[:-1]):
            return _complete_value(tokens[-1], options[tokens[-1]], current_token)
    elif current_token.startswith("-"):
        launchpad_options = {
            f: o
            for f, o in options.items()
            if f.startswith(current_token) and is_launchpad_flag(f, tokens)
        }
        return _complete_flags(
            launchpad_options | ({} if tokens else _get_declared_options(command))
        )
    return Completion(path_kind="files")


def _complete_flags(options: Mapping[str, _Option]) -> Completion:
    return Completion({flag: option.help for flag, option in options.items()})


def _complete_value(flag: str, option: _Option, current_token: str) -> Completion:
    if flag == "--on":
        return Completion(dict.fromkeys(SCHEDULERS, ""))
    if flag == "--profile":
        with suppress(LaunchpadError):
            return Completion(
                dict.fromkeys(list_profile_names(path) if (path := find_config()) else (), "")
            )
    return Completion(path_kind=_PATH_KIND_BY_METAVAR.get(option.metavar, "none"))


def _list_run_ids(current_token: str) -> dict[str, str]:
    """Return the latest runs started in this directory or, if there are none, in any."""
    matches = list(islice(iterate_known_runs(current_token), 4 * _MAX_RUNS))
    local_runs = list(filter(is_started_in_cwd, matches))
    return {run_directory.id: "" for run_directory in (local_runs or matches)[:_MAX_RUNS]}
