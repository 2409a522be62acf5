"""Parses launchpad.yaml into string values, each with its line number."""

import difflib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from launchpad.errors import LaunchpadError
from launchpad.spec.command_line import ALIASES
from launchpad.spec.renames import RENAMED_OPTIONS
from launchpad.spec.yaml_depth import exceeds_depth

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16

_MERGE_KEY = "<<"
_SYNTAX_FIXES = {
    "'\\t'": "replace the tabs with spaces",
    "'`'": "remove the ``` lines of the Markdown code block",
}
_SYNTAX_FIX = "write `key: value` lines, indent with spaces, and quote values with { } : or #"
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Setting:
    value: str | list[str] | None  # None restores the default
    origin: str


def read_settings(path: Path, profile: str | None, keys: Collection[str]) -> dict[str, Setting]:
    """Return the top-level settings, overridden by `profile`. Validate the keys of all profiles.

    Scalars stay strings, and so parse like flags: YAML would convert 1:30:00 and 010 to numbers.
    """
    root_entries = _read_mapping(path, _compose_yaml(path), "the file")
    profiles_node = root_entries.pop("profiles", None)
    settings = _parse_settings(path, root_entries, keys)
    profiles = {
        name: _parse_settings(path, _read_mapping(path, node, f"profile {name}"), keys)
        for name, node in _read_mapping(path, profiles_node, "profiles").items()
    }
    if profile is None:
        return settings
    if _normalize_key(profile) not in profiles:
        raise LaunchpadError(
            f"{path.name} has no profile {profile!r}",
            fix=f"choose one of: {', '.join(profiles)}" if profiles else "add it under `profiles:`",
        )
    return settings | profiles[_normalize_key(profile)]


def list_profile_names(path: Path) -> list[str]:
    profiles = _read_mapping(path, _compose_yaml(path), "the file").get("profiles")
    return list(_read_mapping(path, profiles, "profiles"))


def _normalize_key(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_").replace(" ", "_")


def _compose_yaml(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchpadError(
            f"cannot read {path}: {error.strerror}", fix="make it a readable file, or remove it"
        ) from None
    if len(content) > MAX_BYTES:
        raise LaunchpadError(
            f"{path.name} is over the limit of {MAX_BYTES // 1024} KB",
            fix="keep only launchpad's options in it",
        )
    content = content.replace("\xa0".encode(), b" ")  # as pasted from a web page
    try:
        _check_depth(path, content)
        document: yaml.Node | None = yaml.compose(content, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fixes = (fix for mark, fix in _SYNTAX_FIXES.items() if mark in str(error.problem))
        raise LaunchpadError(
            f"{path.name}{line} is not valid YAML: {error.problem}",
            fix=next(fixes, _SYNTAX_FIX),
        ) from None
    except yaml.YAMLError as error:
        raise LaunchpadError(
            f"{path.name} is not readable text: {str(error).splitlines()[0]}",
            fix="save it as UTF-8, with no control characters",
        ) from None
    return document


def _check_depth(path: Path, content: bytes) -> None:
    if exceeds_depth(content, MAX_DEPTH):
        raise LaunchpadError(
            f"{path.name} nests more than {MAX_DEPTH} levels deep",
            fix="put options at the top, or under `profiles:` and a name",
        )


def _format_location(path: Path, node: yaml.Node) -> str:
    return f"{path.name} line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS


def _read_mapping(
    path: Path, node: yaml.Node | None, description: str, depth: int = 0
) -> dict[str, yaml.Node]:
    if node is None or _is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode) or depth > MAX_DEPTH:
        raise LaunchpadError(
            f"{_format_location(path, node)}: {description} should hold `key: value` lines",
            fix="for example `gpus: 4`, with a space after the colon",
        )
    entries: dict[str, yaml.Node] = {}
    for key_node, value_node in node.value:
        key = _normalize_key(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "[...]"
        if key in entries:
            raise LaunchpadError(
                f"{_format_location(path, key_node)} sets {key} again", fix="keep only one"
            )
        entries[key] = value_node
    if _MERGE_KEY in entries:
        return _read_mapping(path, entries.pop(_MERGE_KEY), _MERGE_KEY, depth + 1) | entries
    return entries


def _decode_as_argument(node: yaml.Node) -> str:
    """Decode the value as `sys.argv` would, which matters outside a UTF-8 locale."""
    return os.fsdecode(node.value.encode(errors="surrogatepass"))


def _parse_settings(
    path: Path, nodes: dict[str, yaml.Node], keys: Collection[str]
) -> dict[str, Setting]:
    settings = {}
    for key, node in nodes.items():
        origin = f"{key} in {_format_location(path, node)}"
        if key not in keys and (renamed := RENAMED_OPTIONS.get(key)):
            raise LaunchpadError(
                f"{origin} was renamed to {renamed.new_name}", fix=f"write {renamed.new_name}"
            )
        if key not in keys:
            suggestions = difflib.get_close_matches(key[:100], [*keys, "profiles"], n=1)
            raise LaunchpadError(
                f"unknown key {origin}",
                fix=f"did you mean {suggestions[0]}?"
                if suggestions
                else "see `launchpad run --help`",
            )
        if (key := ALIASES.get(key, key)) in settings:
            raise LaunchpadError(f"{origin} sets {key} again", fix="keep only one")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise LaunchpadError(
                f"{origin} should be one value or a list of them",
                fix='put a value with braces in quotes: "{checkpoint}"',
            )
        if isinstance(node, yaml.SequenceNode):
            settings[key] = Setting(list(map(_decode_as_argument, items)), origin)
        else:
            settings[key] = Setting(None if _is_null(node) else _decode_as_argument(node), origin)
    return settings
