"""launchpad accepts every option of the installed torchrun, so that a new one fails here."""

import json
import subprocess
import sys

import pytest

from launchpad.errors import LaunchpadError
from launchpad.spec.command_line import ALIASES
from launchpad.spec.load import load_job

DESCRIBE_PARSER = """
import json
from torch.distributed import argparse_util, run
print(json.dumps([
    {
        "name": action.dest,
        "flags": action.option_strings,
        "is_switch": action.nargs == 0,
        "choices": list(action.choices or ()),
        "help": action.help,
        "reads_variable": isinstance(action, (argparse_util.env, argparse_util.check_env)),
    }
    for action in run.get_args_parser()._actions
    if action.option_strings and action.dest not in ("help", "print_completion")
]))
"""
SAMPLE_VALUES = {"signals_to_handle": "SIGUSR1"}


@pytest.fixture(scope="module")
def torchrun_options():
    output = subprocess.check_output([sys.executable, "-c", DESCRIBE_PARSER], text=True)
    options = {option["name"]: option for option in json.loads(output.splitlines()[-1])}
    assert {"nnodes", "nproc_per_node", "standalone"} <= options.keys()
    return options


def get_explicit_fields(arguments, env):
    spec = load_job([*arguments, "train.py"], {"LAUNCHPAD_CONFIG": "", **env})
    return spec.model_fields_set - {"script", "args"}


def list_values(option):
    return option["choices"] or [SAMPLE_VALUES.get(option["name"], "1")]


def test_every_flag_spelling_and_choice_is_accepted(torchrun_options):
    for name, option in torchrun_options.items():
        values = [[]] if option["is_switch"] else [[value] for value in list_values(option)]
        for flag in option["flags"]:
            for value in values:
                assert get_explicit_fields([flag, *value], {}) == {ALIASES.get(name, name)}, flag


def test_every_pet_variable_is_read(torchrun_options):
    names = [name for name, option in torchrun_options.items() if option["reads_variable"]]
    assert "nproc_per_node" in names
    for name in names:
        env = {f"PET_{name.upper()}": list_values(torchrun_options[name])[0]}
        assert get_explicit_fields([], env) == {ALIASES.get(name, name)}, env


def test_every_device_type_of_nproc_per_node_is_accepted(torchrun_options):
    listed = torchrun_options["nproc_per_node"]["help"].partition("[")[2].partition("]")[0]
    device_types = set(listed.split(", ")) - {"int"}
    assert {"auto", "cpu", "gpu"} <= device_types
    for device_type in device_types:
        assert get_explicit_fields(["--nproc-per-node", device_type], {}) == {"nproc_per_node"}


def test_print_completion_names_the_equivalent_command():
    with pytest.raises(LaunchpadError) as caught:
        get_explicit_fields(["--print-completion", "zsh"], {})
    assert "launchpad completion" in caught.value.fix
