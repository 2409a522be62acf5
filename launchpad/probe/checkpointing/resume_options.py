"""Finds the resume options in the script's argparse or click parser, and reports them."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from .patching import Call, Interceptor, wrap_function
from .save_reporter import SaveReporter

_RESUME_FLAG_PATTERN = (
    r"--?(auto[-_]?)?resume([-_]?from)?([-_]?(checkpoint|ckpt|training))?([-_](path|file|dir))?"
)


# These often mean initial weights, so they are only suggested to the user.
_AMBIGUOUS_FLAG_PATTERN = (
    r"--(load|restore|ckpt|checkpoint)([-_](from|ckpt|checkpoint))?([-_](path|file))?"
)


def install(reporter: SaveReporter) -> None:
    active_parsers: list[Any] = []

    def intercept_argparse(call: Call) -> Interceptor:
        parser, arguments = call["self"], call["args"]
        is_outermost = not active_parsers
        if is_outermost and arguments is not None and list(arguments) != sys.argv[1:]:
            return  # it parses something other than the command line
        has_remainder = any(action.nargs in ("...", "A...") for action in parser._actions)
        exclusive_actions = [
            a for group in parser._mutually_exclusive_groups for a in group._group_actions
        ]
        for action in parser._actions:
            value_kind = _get_argparse_value_kind(action)
            if value_kind != "nothing" or action not in exclusive_actions:
                at_front = is_outermost and has_remainder
                _report_option(
                    reporter, action.option_strings, value_kind, action.default, at_front=at_front
                )
        active_parsers.append(parser)
        yield
        active_parsers.pop()

    def intercept_click(call: Call) -> Interceptor:
        for parameter in call["self"].params:
            kinds = {"boolean": "truth", "text": "path", "path": "path", "file": "path"}
            kind = "path" if parameter.type.name == "directory" else kinds.get(parameter.type.name)
            value_kind = "nothing" if getattr(parameter, "is_flag", False) else kind
            at_front = hasattr(call["self"], "commands")
            _report_option(
                reporter, parameter.opts, value_kind, parameter.default, at_front=at_front
            )
        yield

    def wrap_argparse(module: Any) -> None:
        wrap_function(module.ArgumentParser, "parse_known_args", intercept_argparse)

    def wrap_click(module: Any) -> None:
        wrap_function(module.Command, "parse_args", intercept_click)

    reporter.probe.after_import("argparse", wrap_argparse, "resume-options")
    reporter.probe.after_import("click.core", wrap_click, "resume-options")


def _report_option(
    reporter: SaveReporter,
    flags: list[str],
    value_kind: str | None,
    default: object,
    *,
    at_front: bool,
) -> None:
    resume_flags = [flag for flag in flags if re.fullmatch(_RESUME_FLAG_PATTERN, flag)]
    if not (reporter.probe.settings or reporter.probe.is_rank_detector):  # in a standby
        return
    ambiguous_flags = [flag for flag in flags if re.fullmatch(_AMBIGUOUS_FLAG_PATTERN, flag)]
    if ambiguous_flags and value_kind == "path":
        reporter.send("hint", flag=ambiguous_flags[0])
    if resume_flags and value_kind:
        value_kind = (
            "folder" if value_kind == "path" and resume_flags[0].endswith("dir") else value_kind
        )
        aliases = [flag for flag in flags if flag != resume_flags[0]]
        default = os.fspath(default) if isinstance(default, os.PathLike) else default
        default = default if isinstance(default, (str, bool)) else None
        flags = [resume_flags[0], *aliases]
        reporter.send("option", flags=flags, takes=value_kind, default=default, at_front=at_front)


def _get_argparse_value_kind(action: Any) -> str | None:
    """Return None for a value that launchpad cannot supply, such as an epoch or a choice."""
    if action.nargs == 0:
        is_switch = action.const is True or type(action).__name__ == "BooleanOptionalAction"
        return "nothing" if is_switch else None
    if action.nargs not in (None, "?", 1) or action.choices or action.type in (int, float):
        return None
    if "bool" in getattr(action.type, "__name__", "").lower():
        return "truth"
    if isinstance(action.default, bool) and action.type not in (str, os.path.abspath):
        return "truth" if action.type else "path"
    return "path"
