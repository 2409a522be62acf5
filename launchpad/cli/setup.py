"""The commands that set up a shell or an editor: `completion` and `schema`."""

import json
import sys
from typing import Annotated

import typer

from launchpad.errors import LaunchpadError
lazy from launchpad.cli.completion import SHELLS, complete_line
lazy from launchpad.spec.schema import build_schema
lazy from launchpad.templating import get_builtin_template


def register(app: typer.Typer) -> None:
    app.command()(completion)
    app.command()(schema)
    app.command(hidden=True)(complete)


def completion(shell: Annotated[str, typer.Argument(help="bash, zsh or fish.")]) -> None:
    """Print the script that completes launchpad's commands, options and runs in a shell.

    \b
    Examples:
      launchpad completion bash >> ~/.bashrc
      launchpad completion zsh >> ~/.zshrc
      launchpad completion fish > ~/.config/fish/completions/launchpad.fish
    """
    if shell not in SHELLS:
        raise LaunchpadError(f"there is no completion for {shell!r}", fix="name bash, zsh or fish")
    print(get_builtin_template(f"completion/launchpad.{shell}").read_text(), end="")


def schema() -> None:
    """Print the JSON Schema of launchpad.yaml, for an editor or a check in CI.

    \b
    Example:
      launchpad schema > launchpad.schema.json
    """
    print(json.dumps(build_schema(), indent=2))


def complete(ctx: typer.Context) -> None:
    """Called by the completion scripts. Reads the line from stdin, as it may contain a secret."""
    line = sys.stdin.buffer.read().decode(errors="replace").removesuffix("\n")
    print(complete_line(ctx.find_root().command, line))
