"""Generates the JSON Schema of launchpad.yaml from the pydantic models.

The loader reads every scalar as a string, so each type also accepts its string representation.
"""

import re
from typing import Any

from pydantic import BaseModel

from launchpad.spec import SCHEDULERS
from launchpad.spec.command_line import ALIASES, SCHEDULER_KEY
from launchpad.spec.job import Options
from launchpad.spec.patterns import match_any_case, match_integer_range
from launchpad.spec.scheduler_options import REPEATABLE, get_options_models

Schema = dict[str, Any]

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum")
_BOOLEAN_PATTERN = match_any_case(
    "true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0"
)
_FLOAT_PATTERN = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


def build_schema() -> Schema:
    options = _build_option_schemas(Options)
    schedulers = {"type": "string", "pattern": rf"^\s*{match_any_case(*SCHEDULERS)}\s*$"}
    options[SCHEDULER_KEY] = {
        "description": "The scheduler for `submit` and `render`.",
        "anyOf": [{"enum": [*SCHEDULERS, None]}, schedulers],
    }
    for model in get_options_models().values():
        for name, option in _build_option_schemas(model).items():
            if name in options:  # the schedulers share some names
                option["anyOf"] += options[name]["anyOf"]
            options[name] = option
    options |= {alias: options[name] for alias, name in ALIASES.items()}
    profiles = {
        "description": "Named sets of options, for --profile.",
        "type": ["object", "null"],
        "additionalProperties": {"$ref": "#/definitions/profile"},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "launchpad.yaml",
        **_build_mapping_schema([*options, "profiles"]),
        "definitions": {
            **options,
            "profiles": profiles,
            "profile": _build_mapping_schema(list(options)),
        },
    }


def _build_mapping_schema(names: list[str]) -> Schema:
    """Editors complete `properties`; `patternProperties` accepts the other spellings of a key."""
    references = {name: {"$ref": f"#/definitions/{name}"} for name in names}
    return {
        "type": ["object", "null"],
        "properties": references,
        "patternProperties": {
            rf"^\s*-*{match_any_case(name).replace('_', '[-_ ]')}\s*$": reference
            for name, reference in references.items()
        },
        "additionalProperties": False,
    }


def _build_option_schemas(model: type[BaseModel]) -> dict[str, Schema]:
    options = {}
    for name, strict_schema in model.model_json_schema()["properties"].items():
        field, forms = model.model_fields[name], _list_accepted_forms(strict_schema)
        if REPEATABLE in field.metadata and "items" in strict_schema:
            forms += _list_accepted_forms(strict_schema["items"])
        help = field.description or "As torchrun's option of this name."
        help = f"If false: {help}" if field.default is True else help
        options[name] = {"description": help, "anyOf": [*forms, {"type": "null"}]}
    return options


def _list_accepted_forms(strict_schema: Schema) -> list[Schema]:
    """Return a schema for each YAML type that the loader accepts for `strict_schema`."""
    bounds = {key: strict_schema[key] for key in _BOUNDS if key in strict_schema}
    if "anyOf" in strict_schema:
        return [form for choice in strict_schema["anyOf"] for form in _list_accepted_forms(choice)]
    if "enum" in strict_schema:
        return [{"enum": strict_schema["enum"]}]
    if strict_schema["type"] == "array":
        return [{"type": "array", "items": {"anyOf": _list_accepted_forms(strict_schema["items"])}}]
    if strict_schema["type"] == "boolean":
        return [{"type": "boolean"}, {"enum": [0, 1]}, _build_string_schema(_BOOLEAN_PATTERN)]
    if strict_schema["type"] == "integer":
        digits = match_integer_range(bounds.get("minimum", 0), bounds.get("maximum"))
        return [{"type": "integer", **bounds}, _build_string_schema(rf"\s*\+?{digits}\s*")]
    if strict_schema["type"] == "number":
        positive = r"(?=.*[1-9])\+?" if bounds else "[-+]?"
        return [
            {"type": "number", **bounds},
            _build_string_schema(rf"\s*{positive}{_FLOAT_PATTERN}\s*"),
        ]
    if strict_schema["type"] == "string":
        text: Schema = {
            key: strict_schema[key]
            for key in ("type", "pattern", "minLength")
            if key in strict_schema
        }
        return [text, *_list_unquoted_forms(text.get("pattern", ""), bounds)]
    return []


def _list_unquoted_forms(pattern: str, bounds: Schema) -> list[Schema]:
    """Unquoted text such as 90 or true reaches a schema validator as a number or a boolean."""

    def accepts(text: str) -> bool:
        return bool(re.search(pattern, text))

    forms: list[Schema] = [{"type": "boolean"}] if accepts("true") else []
    if accepts("1"):
        lower_bound = (
            {} if accepts("-1") else {"minimum" if accepts("0") else "exclusiveMinimum": 0}
        )
        forms.append({"type": "number" if accepts("1.5") else "integer", **lower_bound, **bounds})
    return forms


def _build_string_schema(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}
