"""Loads and validates the catalogue of causes: causes/*.yaml, plus an optional site file."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

lazy import yaml

from launchpad.diagnosis.cause import Cause, RestartRule, Signature, Weight
from launchpad.errors import LaunchpadError
lazy from launchpad.diagnosis.signature_matcher import SignatureMatcher

MAX_FILE_BYTES = 1 << 20
SIGNATURE_TEXT_LENGTHS = range(4, 201)
_BUILT_IN_DIRECTORY = Path(__file__).with_name("causes")
_CAUSE_KEYS = (
    "title",
    "explanation",
    "fix",
    "restart",
    "follows",
    "explained_by",
    "whole_job",
    "signatures",
)
_SIGNATURE_KEYS = ("text", "pattern", "unless", "within", "weight", "even_as_warning", "fix")


class Catalogue:
    """Maps cause ids to causes. Reads its files on first use, to stay off the launch path."""

    def __init__(self, causes: Mapping[str, Cause] | None = None) -> None:
        self._causes = causes

    @property
    def causes(self) -> Mapping[str, Cause]:
        return self._causes or _load_built_in_causes()

    def __getitem__(self, cause: str) -> Cause:
        """Return `unknown` for an id that is not listed, such as one from an older record."""
        return self.causes.get(cause) or self.causes["unknown"]

    @cached_property
    def matcher(self) -> SignatureMatcher:
        return SignatureMatcher(self.causes.values())

    def prepare(self) -> None:
        """Load the files and compile the patterns, so that the first diagnosis is not delayed."""
        self.matcher.compile()


def load_catalogue(extra: Path | None = None) -> Catalogue:
    if extra is None:
        return Catalogue()
    try:
        return Catalogue(
            _merge_causes(_load_built_in_causes(), _read_causes_file(extra), from_site=True)
        )
    except ValueError as error:
        raise LaunchpadError(
            f"{extra}: {error}", fix="see 'Your own causes' in docs/diagnosis.md for the format"
        ) from None


@cache
def _load_built_in_causes() -> Mapping[str, Cause]:
    entries = {
        k: v
        for path in sorted(_BUILT_IN_DIRECTORY.glob("*.yaml"))
        for k, v in _read_causes_file(path).items()
    }
    return _merge_causes({}, entries, from_site=False)


def _read_causes_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError("a file of causes may hold at most 1 MB")
        # The C loader is ten times as fast, but deep nesting overflows its stack.
        trusted = path.parent == _BUILT_IN_DIRECTORY and yaml.__with_libyaml__
        entries = yaml.load(content, yaml.CSafeLoader if trusted else yaml.SafeLoader)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"this is not valid YAML: {error}") from None
    if not isinstance(entries, dict | None):
        raise ValueError("expected one entry for each cause, under its id")
    return entries or {}


def _merge_causes(
    base_causes: Mapping[str, Cause], entries: dict[Any, Any], *, from_site: bool
) -> dict[str, Cause]:
    causes = dict(base_causes)
    for cause_id, entry in entries.items():
        try:
            causes[cause_id] = _parse_cause(cause_id, entry, base_causes.get(cause_id), from_site)
            for related_id in (*causes[cause_id].follows, *causes[cause_id].explained_by):
                _validate_choice("cause", related_id, [*base_causes, *map(str, entries)])
        except ValueError as error:
            raise ValueError(f"{cause_id}: {error}") from None
    return causes


def _parse_cause(cause_id: Any, entry: Any, base: Cause | None, from_site: bool) -> Cause:
    if not isinstance(cause_id, str) or not re.fullmatch(r"[a-z][a-z0-9-]{1,63}", cause_id):
        raise ValueError("an id is made of lower-case letters, digits and hyphens")
    values = _validate_entry(
        entry, _CAUSE_KEYS, follows=list, explained_by=list, signatures=list, whole_job=bool
    )
    if "restart" in values:
        _validate_choice("restart rule", values["restart"], get_args(RestartRule))
    if base is None:
        if missing_keys := [key for key in ("title", "fix") if key not in values]:
            raise ValueError(f"a new cause needs a {missing_keys[0]}")
        base = Cause(cause_id, values["title"], values["fix"])
    signatures = [
        _parse_signature(cause_id, signature_entry, from_site)
        for signature_entry in values.get("signatures", ())
    ]
    values["signatures"] = (*signatures, *base.signatures)
    for key in ("follows", "explained_by"):
        if not all(isinstance(related_id, str) for related_id in values.get(key, ())):
            raise ValueError(f"{key} must be a list of ids")
        values[key] = (*getattr(base, key), *values.get(key, ()))
    return replace(base, **values)


def _parse_signature(cause: str, entry: Any, from_site: bool) -> Signature:
    values = _validate_entry(
        {"text": entry} if isinstance(entry, str) else entry, _SIGNATURE_KEYS, even_as_warning=bool
    )
    text = values.get("text", "")
    if len(text.encode()) not in SIGNATURE_TEXT_LENGTHS or "\n" in text:
        raise ValueError(f"a signature needs a text of 4 to 200 bytes on one line, not {text!r}")
    _validate_choice("weight", values.get("weight", "proof"), get_args(Weight))
    for key in ("pattern", "unless", "within") if from_site else ():
        try:
            re.compile(values.get(key, ""))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(
                f"{key} {values[key]!r} is not a valid regular expression: {error}"
            ) from None
    return Signature(cause, from_site=from_site, **values)


def _validate_entry(entry: Any, keys: Collection[str], **types: type) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"expected keys among {', '.join(keys)}")
    for key, value in entry.items():
        _validate_choice("key", str(key), keys, "; put quotes around a text that has a colon")
        expected_type = types.get(key, str)
        if not isinstance(value, expected_type):
            type_name = {str: "text", list: "a list", bool: "true or false"}[expected_type]
            raise ValueError(f"{key} must be {type_name}")
    return dict(entry)


def _validate_choice(
    field_name: str, value: str, allowed: Collection[str], advice: str = ""
) -> None:
    if value in allowed:
        return
    close_matches = difflib.get_close_matches(value.lower(), allowed, n=1)
    help_text = (
        f"did you mean {close_matches[0]}?"
        if close_matches
        else f"use one of {', '.join(allowed)}{advice}"
    )
    raise ValueError(f"unknown {field_name} {value!r}: {help_text}")
