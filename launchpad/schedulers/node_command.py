"""Converts a `JobSpec` into the `launchpad run` command line that runs on each node."""

import itertools
import re
import shlex
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass

from launchpad.errors import LaunchpadError
from launchpad.redaction import contains_secret, get_redactor, redact_arguments
from launchpad.spec.command_line import format_flag
from launchpad.spec.job import JobSpec, Options
from launchpad.spec.load import NOTIFY_VARIABLE
from launchpad.spec.values import NO_URLS

_HIDDEN_PREFIX = "LAUNCHPAD_HIDDEN_"
_PLACEHOLDER = re.compile(r"<hidden:(\d+)>")
# The scheduler sets these options, or they apply only to the submitting terminal.
_SUBMITTER_ONLY_OPTIONS = {
    *("detach", "run_dir", "standalone", "node_rank", "master_addr", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_conf"),
    "notify",  # passed in an environment variable
}


@dataclass(frozen=True)
class NodeCommand:
    options: list[str]  # each is a single argument, `--name=value`
    command: list[str]  # the script and its arguments
    secret_env: dict[str, str]
    """Environment variables that must not be written to any file.

    There is one for each argument that contains a secret. The placeholder `<hidden:0>` refers to
    the value of LAUNCHPAD_HIDDEN_0.
    """

    @property
    def arguments(self) -> list[str]:
        """The arguments after `launchpad run`."""
        return [*self.options, "--", *self.command]


def build_node_command(spec: JobSpec, excluded_options: Collection[str] = ()) -> NodeCommand:
    secret_env: dict[str, str] = {}

    def hide_if_secret(argument: str, is_secret: bool) -> str:
        return (
            hide_argument(argument, secret_env)
            if is_secret or _PLACEHOLDER.fullmatch(argument)
            else argument
        )

    options = []
    for name, field in Options.model_fields.items():
        value = getattr(spec, name)
        if (
            name in _SUBMITTER_ONLY_OPTIONS
            or name in excluded_options
            or name not in spec.model_fields_set
        ):
            continue
        if value is None or (isinstance(value, bool | tuple) and value == field.default):
            continue
        flag = (
            format_flag(name)
            if isinstance(value, bool)
            else f"{format_flag(name)}={_format_option_value(name, value)}"
        )
        arguments = list(value) if name == "resume_with" else [flag]
        options.append(hide_if_secret(flag, contains_secret(arguments)))
    arguments = [spec.script, *spec.args]
    redacted_arguments = redact_arguments(arguments)
    command = [
        hide_if_secret(argument, argument != redacted)
        for argument, redacted in zip(arguments, redacted_arguments, strict=True)
    ]
    if spec.notify:
        secret_env[NOTIFY_VARIABLE] = " ".join(spec.notify)
    elif "notify" in spec.model_fields_set:  # Slurm exports the submitter's variables
        options.append(f"--notify={NO_URLS}")
    return NodeCommand(options, command, secret_env)


def hide_argument(argument: str, env: MutableMapping[str, str]) -> str:
    """Store `argument` in a new variable of `env`, and return its placeholder."""
    index = next(n for n in itertools.count() if f"{_HIDDEN_PREFIX}{n}" not in env)
    env[f"{_HIDDEN_PREFIX}{index}"] = argument
    return f"<hidden:{index}>"


def restore_hidden_arguments(arguments: Sequence[str], env: MutableMapping[str, str]) -> list[str]:
    """Replace the placeholders in `arguments`, and remove their variables from `env`."""
    secret_env = {name: env.pop(name) for name in list(env) if name.startswith(_HIDDEN_PREFIX)}
    restored = []
    for argument in arguments:
        if placeholder := _PLACEHOLDER.fullmatch(argument):
            if (name := _HIDDEN_PREFIX + placeholder[1]) not in secret_env:
                raise LaunchpadError(
                    f"{argument} is the placeholder of a secret argument, and {name} is not set",
                    fix=f"set {name} to the complete argument, or use `launchpad submit`",
                )
            argument = secret_env[name]
        restored.append(argument)
    # The submitter may have detected a secret through a variable that is not set on this node.
    undetected_secrets = (
        set(redact_arguments(restored)) & set(secret_env.values()) if secret_env else ()
    )
    get_redactor().add_values(
        argument.rpartition("=")[2] or argument for argument in undetected_secrets
    )
    return restored


def _format_option_value(name: str, value: object) -> str:
    if name == "ram_per_rank" and isinstance(value, int):
        power = max(power for power in range(4) if value % 1024**power == 0)
        return f"{value // 1024**power}{'BKMG'[power]}"
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if isinstance(value, tuple):
        return shlex.join(value) if name == "resume_with" else ",".join(map(str, value))
    return str(value)
