"""Inserts a checkpoint's path into the script's arguments, replacing any earlier value."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

PLACEHOLDER = "{checkpoint}"
_OVERRIDE_PATTERN = re.compile(r"(\+{0,2})([\w.@/-]+)=")


@dataclass(frozen=True)
class ArgumentEdit:
    """Applies the --resume-with template if there is one, or else the script's resume options."""

    path: str
    template: tuple[str, ...] = ()
    uses_hydra: bool = False
    options: tuple[dict[str, Any], ...] = ()

    def apply(self, args: Sequence[str]) -> tuple[str, ...]:
        if self.template:
            return apply_template(args, self.template, self.path, uses_hydra=self.uses_hydra)
        return apply_script_options(args, self.options, self.path)


def apply_template(
    args: Sequence[str], template: Sequence[str], path: str, *, uses_hydra: bool = False
) -> tuple[str, ...]:
    """`template` is the value of --resume-with, split into arguments."""
    arguments = list(args)
    for group in _group_template_arguments(template):
        first = group[0]
        substituted = [argument.replace(PLACEHOLDER, path) for argument in group]
        if first.startswith("-"):
            takes_value = len(group) > 1 or "=" in first
            arguments = _set_option(
                arguments, [first.partition("=")[0]], substituted, takes_value=takes_value
            )
        elif override := _OVERRIDE_PATTERN.match(first):
            arguments = _set_override(arguments, override, path, uses_hydra)
        else:
            arguments = _set_option(arguments, [], substituted, takes_value=False)
    return tuple(arguments)


def apply_script_options(
    args: Sequence[str], options: Iterable[dict[str, Any]], path: str
) -> tuple[str, ...]:
    """`options` are the resume options of the script's parser, as the probe reports them."""
    arguments = list(args)
    has_path = False
    for option in sorted(options, key=lambda option: option["takes"] == "folder"):
        takes, flags = option["takes"], option["flags"]
        if takes in ("path", "folder"):
            if has_path:
                continue
            has_path = True
        directory = path if os.path.isdir(path) else os.path.dirname(path)
        value = {"nothing": [], "truth": ["True"], "path": [path], "folder": [directory]}[takes]
        replacement = [flags[0], *value]
        arguments = _set_option(
            arguments, flags, replacement, takes_value=bool(value), at_front=option["at_front"]
        )
    return tuple(arguments)


def get_option_value(args: Sequence[str], option: Mapping[str, Any]) -> str | bool | None:
    """Return the value that the script's parser assigns to `option`: True for a bare flag."""
    value: str | bool | None = option.get("default")
    arguments = list(takewhile(lambda argument: argument != "--", args))
    for argument, next_argument in pairwise([*arguments, "-"]):
        flag, equals, inline_value = argument.partition("=")
        if flag in option["flags"]:
            has_value = option["takes"] != "nothing" and not next_argument.startswith("-")
            value = inline_value if equals else next_argument if has_value else True
    return value


def has_resume_argument(args: Sequence[str], template: Sequence[str]) -> bool:
    """Return whether `args` already contains the option that `template` sets to the path."""
    present_flags = {argument.partition("=")[0].lstrip("+") for argument in args}
    groups = [
        group for group in _group_template_arguments(template) if PLACEHOLDER in " ".join(group)
    ]
    return any(group[0].partition("=")[0].lstrip("+") in present_flags for group in groups)


def _group_template_arguments(template: Sequence[str]) -> list[list[str]]:
    """Group each option with its values."""
    groups: list[list[str]] = []
    for argument in template:
        awaits_value = groups and groups[-1][0].startswith("-") and "=" not in groups[-1][0]
        if awaits_value and not argument.startswith("-"):
            groups[-1].append(argument)
        else:
            groups.append([argument])
    return groups


def _set_option(
    arguments: list[str],
    flags: list[str],
    replacement: list[str],
    *,
    takes_value: bool,
    at_front: bool = False,
) -> list[str]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    # An option such as mmengine's --cfg-options accumulates overrides; the last one applies.
    accumulates = (
        len(replacement) > 1
        and _OVERRIDE_PATTERN.match(replacement[1])
        and not replacement[1].startswith("/")
    )
    remaining: list[str] = []
    insert_index = None
    index = 0
    while index < end:
        flag, equals, _ = arguments[index].partition("=")
        index += 1
        if flag not in flags:
            remaining.append(arguments[index - 1])
        elif accumulates and not equals:
            values = []
            while index < end and not arguments[index].startswith("-"):
                values.append(arguments[index])
                index += 1
            insert_index, replacement = len(remaining), [replacement[0], *values, *replacement[1:]]
        else:
            insert_index = len(remaining)
            if takes_value and not equals and index < end and not arguments[index].startswith("-"):
                index += 1
    if insert_index is None:
        insert_index = 0 if at_front else len(remaining)
    return [*remaining[:insert_index], *replacement, *remaining[insert_index:], *arguments[end:]]


def _set_override(
    arguments: list[str], override: re.Match[str], path: str, uses_hydra: bool
) -> list[str]:
    prefix, key = override[1], override[2]
    value = override.string[override.end() :]
    if uses_hydra and PLACEHOLDER in value and value[0] not in "'\"[{":
        value = quote_for_hydra(value.replace(PLACEHOLDER, path))
    elif uses_hydra and value == PLACEHOLDER:
        value = quote_for_hydra(path)
    else:
        value = value.replace(PLACEHOLDER, path)
    matches = {i: _OVERRIDE_PATTERN.match(argument) for i, argument in enumerate(arguments)}
    matches_for_key = {i: match for i, match in matches.items() if match and match[2] == key}
    if not matches_for_key:
        # Hydra's parser requires its overrides to be contiguous.
        last_index = max(
            (i for i, match in matches.items() if match and arguments[i][0] != "-"), default=None
        )
        insert_index = len(arguments) if last_index is None else last_index + 1
        return [*arguments[:insert_index], f"{prefix}{key}={value}", *arguments[insert_index:]]
    return [
        f"{matches_for_key[i][1]}{key}={value}" if i in matches_for_key else argument
        for i, argument in enumerate(arguments)
    ]


def quote_for_hydra(value: str) -> str:
    """Lightning's `epoch=0-step=5.ckpt` is a syntax error to Hydra unless it is quoted."""
    if re.fullmatch(r"[A-Za-z0-9_./-]+", value):
        return value
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"'{escaped}'"
