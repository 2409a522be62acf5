"""The JSON Schema of launchpad.yaml accepts exactly what the loader accepts."""

import json
import re

import jsonschema
import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML

from launchpad.errors import LaunchpadError
from launchpad.spec import values
from launchpad.spec.job import Options
from launchpad.spec.load import load_submission
from launchpad.spec.patterns import match_integer_range
from launchpad.spec.scheduler_options import get_options_models
from launchpad.spec.schema import build_schema

SCHEMA = build_schema()
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
MODELS = {"run": Options, **get_options_models()}
VALUES = [
    *("", "''", "0", "1", "3", "90", "-1", "1.5", "'4'", "'0'", "1025", "'70000'", "true", "Yes"),
    *("off", "maybe", "ALL", "auto", "10m", "1h 30min", "0s", "1:30:00", "12:00", "2-12", "96G"),
    *("1.5 gb", "2:2", "1:4", "0:1,1:3", "usr1", "SIGKILL", "TERM, hup", "0,1", "spawn", "/data"),
    *("claim:/data:ro", "A=b", "rdma/hca=4", "Two Words", "--resume {checkpoint}", "--from {x}"),
    *("a 'b", "[]", "[1, 2]", "[usr1]", "[A=b]", "[[a]]", "{a: b}"),
]


def schema_accepts(text):
    """Parse `text` as YAML 1.2, as editors do."""
    return VALIDATOR.is_valid(YAML(typ="safe", pure=True).load(text))


def loader_accepts(text, schedulers=("slurm",), flags=()):
    with open("launchpad.yaml", "w") as file:
        file.write(text)
    for scheduler in schedulers:
        try:
            return bool(load_submission([f"--on={scheduler}", *flags, "train.py"], {}))
        except LaunchpadError:
            continue
    return False


def test_schema_command_prints_a_schema_that_validates_the_examples(workspace):
    printed = json.loads(workspace.cli("schema", check=True).stdout)
    jsonschema.Draft7Validator.check_schema(printed)
    assert printed == SCHEMA
    texts = [path.read_text() for path in ROOT.glob("*/examples/launchpad.yaml")]
    for page in ("configuration", "monitoring"):
        blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
        texts += [block for block in blocks if "apiVersion" not in block]
    assert len(texts) >= 4
    for text in texts:
        VALIDATOR.validate(YAML(typ="safe", pure=True).load(text))


def list_one_key_per_type():
    key_by_type = {}
    for model in MODELS.values():
        for name in model.model_fields:
            key_by_type.setdefault(json.dumps(SCHEMA["definitions"][name]["anyOf"]), name)
    return list(key_by_type.values())


@pytest.mark.parametrize("key", list_one_key_per_type())
def test_schema_and_loader_agree_on_values(here, key):
    schedulers = [name for name, model in get_options_models().items() if key in model.model_fields]
    texts = [f"{key}: {value}" for value in VALUES]
    mismatches = [
        t for t in texts if schema_accepts(t) != loader_accepts(t, schedulers or ["slurm"])
    ]
    assert mismatches == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("# nothing", True),
        ("Max-Restarts: 1\n--nnodes: 2\nhang timeout: 5m\nON: Slurm", True),
        ("profiles:", True),
        ("profiles:\n  a: &a {gpus: 2}\n  b: {<<: *a, time: 12h}\n  c:", True),
        ("gpu: 4", False),
        ("- gpus", False),
        ("profiles: [a]", False),
        ("profiles: {a: 4}", False),
        ("profiles: {a: {gpu: 4}}", False),
        ("profiles: {a: {profiles: {}}}", False),
        ("script: train.py", False),
    ],
)
def test_schema_and_loader_agree_on_keys_and_profiles(here, text, is_valid):
    assert (schema_accepts(text), loader_accepts(text)) == (is_valid, is_valid)


def test_invalid_value_in_a_profile_is_rejected(here):
    text = "profiles: {a: {ram_per_rank: 24}}"
    assert (schema_accepts(text), loader_accepts(text, flags=["--profile=a"])) == (False, False)


PARTS = ["0", "1", "30", "07", ".", ":", " ", "m", "MS", "h", "day", "G", "i", "B", "-", "x"]
ADAPTERS = {"hang_timeout": TypeAdapter(values.Duration), "ram_per_rank": TypeAdapter(values.Size)}


@settings(max_examples=400)
@given(st.sampled_from(list(ADAPTERS)), st.lists(st.sampled_from(PARTS), max_size=5).map("".join))
def test_schema_and_parser_agree_on_durations_and_sizes(key, text):
    try:
        is_parsed = bool(ADAPTERS[key].validate_python(text))
    except ValidationError as error:
        if "greater than 0" in str(error) and re.search("[1-9]", text):
            return  # less than a byte
        is_parsed = False
    assert VALIDATOR.is_valid({key: text}) == is_parsed


@pytest.mark.parametrize(("minimum", "maximum"), [(1, 1024), (0, 65535)])
def test_integer_range_pattern_matches_exactly_the_range(minimum, maximum):
    pattern = re.compile(match_integer_range(minimum, maximum))
    assert [n for n in range(70000) if pattern.fullmatch(str(n))] == [*range(minimum, maximum + 1)]
