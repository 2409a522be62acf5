"""Generates the command reference: `python docs/generate_commands.py > docs/commands.md`."""

import textwrap
from typing import Any

import typer.main

from launchpad.cli.main import app
from launchpad.errors import ExitCode
from launchpad.spec.command_line import format_flag
from launchpad.spec.job import TorchrunOptions
from launchpad.spec.renames import RENAMED_OPTIONS, map_renamed_flags

_HELP_WIDTH = 100
_EXIT_CODE_DESCRIPTIONS = {
    ExitCode.SUCCEEDED: "The job or the command succeeded.",
    ExitCode.FAILED: "The job failed, or its stdout could not be written.",
    ExitCode.USAGE: "An option or a file is invalid, or the run does not exist.",
    ExitCode.PREFLIGHT_FAILED: "A [preflight check](checks.md) failed.",
}


def render_commands_page() -> str:
    group: Any = typer.main.get_command(app)
    root_context = group.context_class(
        group, info_name="launchpad", terminal_width=_HELP_WIDTH, **group.context_settings
    )
    commands = {name: command for name, command in group.commands.items() if not command.hidden}
    rows = [
        "<!-- Generated from the code by `python docs/generate_commands.py`. -->",
        "# Commands",
        "",
        "The options of `run`, `wrap` and `submit` are also keys of",
        "[launchpad.yaml](configuration.md). See also the [exit codes](#exit-codes).",
        "",
        "| Command | Purpose |",
        "|---|---|",
        *(
            f"| [{name}](#{name}) | {command.get_short_help_str(2 * _HELP_WIDTH)} |"
            for name, command in commands.items()
        ),
    ]
    for name, command in commands.items():
        context = command.context_class(command, info_name=name, parent=root_context)
        help_text = command.get_help(context)
        if name == "render":  # its options are those of `submit`
            help_text = help_text.partition("\nOptions")[0] + "\nOptions: as for submit."
        rows += ["", f"## {name}", "", "```text", help_text, "```"]
    return "\n".join([*rows, "", *_list_option_rows(), "", *_list_exit_code_rows()]) + "\n"


def _list_option_rows() -> list[str]:
    torchrun_flags = ", ".join(f"`{format_flag(name)}`" for name in TorchrunOptions.model_fields)
    return [
        "## torchrun's options",
        "",
        "`run` accepts these with dashes or underscores, and as `PET_*` variables.",
        "[running.md](running.md#migrating-from-torchrun) lists the differences from torchrun.",
        "",
        textwrap.fill(f"{torchrun_flags}.", _HELP_WIDTH, break_on_hyphens=False),
        "",
        "## Renamed options",
        "",
        "An old name is an error that gives the new name.",
        "",
        "| Old name | New name |",
        "|---|---|",
        *(
            f"| `{old_flag}` | `{new_flag}` |"
            for old_name, renamed in RENAMED_OPTIONS.items()
            for old_flag, new_flag in map_renamed_flags(old_name, renamed).items()
        ),
    ]


def _list_exit_code_rows() -> list[str]:
    return [
        "## Exit codes",
        "",
        "| Exit code | Meaning |",
        "|---|---|",
        *(f"| {code.value} | {_EXIT_CODE_DESCRIPTIONS[code]} |" for code in ExitCode),
        "| 128 + N | Signal N terminated the run. After `launchpad cancel`, the code is 143. |",
    ]


if __name__ == "__main__":
    print(render_commands_page(), end="")
