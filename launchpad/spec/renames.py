"""Renamed options. The old name is an error in user input, and is migrated in stored data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launchpad.spec.job import Options


class RenamedOption(NamedTuple):
    new_name: str
    is_switch: bool = False
    only_before_script: bool = False
    """Whether the old name, after the script, was an argument of the script."""


RENAMED_OPTIONS = {
    "snapshot": RenamedOption("code_snapshot", is_switch=True, only_before_script=True),
    "hang_patience": RenamedOption("idle_timeout"),
    "save_time": RenamedOption("signal_lead_time"),
}
"""By old field name. Entries are permanent, because old run records must stay resumable."""


def map_renamed_flags(old_name: str, renamed: RenamedOption) -> dict[str, str]:
    """Return the new flag for each old flag of one option."""
    return {
        prefix + old_name.replace("_", "-"): prefix + renamed.new_name.replace("_", "-")
        for prefix in (("--", "--no-") if renamed.is_switch else ("--",))
    }


def migrate_submission(submission: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which `spec` and the scheduler's `options` use the current field names."""
    spec, options = dict(submission["spec"]), dict(submission.get("options") or {})
    for old_name, renamed in RENAMED_OPTIONS.items():
        destination = spec if renamed.new_name in Options.model_fields else options
        for source in (spec, options):
            if old_name in source:
                destination[renamed.new_name] = source.pop(old_name)
    return {**submission, "spec": spec, "options": options}


def migrate_node_arguments(arguments: Sequence[str]) -> list[str]:
    """Rename the flags in the stored command line of a job that an older release submitted.

    Such a command line has the form `--name=value ... -- SCRIPT ARGUMENTS`.
    """
    option_count = arguments.index("--") if "--" in arguments else 0
    return [*map(_migrate_flag, arguments[:option_count]), *arguments[option_count:]]


def _migrate_flag(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    for old_name, renamed in RENAMED_OPTIONS.items():
        flag = map_renamed_flags(old_name, renamed).get(flag, flag)
    return flag + equals + value
