"""Finds a job's project directory, its script, and the configuration files in its arguments."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launchpad.probe.code_snapshot.protocol import CONFIG_SUFFIXES
from launchpad.spec.job import JobSpec
from launchpad.spec.script import find_script_index, get_script_argument

_CONFIG_OPTION = re.compile(r"(?i)conf|cfg|gin|recipe|param|setting|deepspeed|^-c$")


def contains_home(directory: Path) -> bool:
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(directory)


def find_repository(start: Path) -> Path | None:
    """Return the enclosing git repository, ignoring one that contains the home directory."""
    for directory in (start, *start.parents):
        if contains_home(directory):
            break
        if os.path.exists(directory / ".git"):
            return directory
    return None


def find_project(spec: JobSpec) -> Path:
    """Return the script's repository, else the working directory, else the script's directory."""
    cwd, script = spec.cwd.resolve(), find_script(spec)
    start = script.resolve().parent if script else cwd
    if "site-packages" in start.parts:
        start = cwd
    is_below_cwd = start.is_relative_to(cwd) and not contains_home(cwd)
    return find_repository(start) or (cwd if is_below_cwd else start)


def find_script(spec: JobSpec) -> Path | None:
    script_argument = get_script_argument(spec)
    is_on_path = spec.no_python and not find_script_index(spec) and os.sep not in script_argument
    if spec.module or is_on_path or not os.path.isfile(spec.cwd / script_argument):
        return None
    return normalize_path(spec.cwd / script_argument)


def find_named_files(spec: JobSpec) -> set[Path]:
    """Return the script, and the source and configuration files that the arguments name."""
    paths = {*filter(None, [find_script(spec)]), *_find_argument_files(spec)}
    return paths | {path.resolve() for path in paths}


def normalize_path(path: Path) -> Path:
    """Resolve symbolic links in all but the last component, as the job's processes do."""
    return Path(os.path.realpath(path.parent), path.name)


def _find_argument_files(spec: JobSpec) -> Iterator[Path]:
    for previous, argument in zip(["", *spec.args], spec.args, strict=False):
        option, _, value = argument.rpartition("=")
        option = option or (previous if previous.startswith("-") and "=" not in previous else "")
        # JSON is also a format of data sets and of training state.
        is_json_config = value.endswith(".json") and (not option or _CONFIG_OPTION.search(option))
        is_candidate = is_json_config or value.endswith((".py", ".sh", *CONFIG_SUFFIXES))
        if is_candidate and os.path.isfile(spec.cwd / value):
            yield normalize_path(spec.cwd / value)
