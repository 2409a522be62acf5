"""Each private torch interface that the probe uses, so that a torch release fails here first."""

import inspect
import sys

import pytest
from harness import middle_python, old_python
from watchdog.contract import SCRIPT, check_torch_contract

from launchpad.probe import torch_internals


@pytest.mark.parametrize("backend", ["gloo", "standin"])
def test_contract_holds_on_the_installed_torch(tmp_path, backend):
    check_torch_contract(sys.executable, backend, tmp_path)


@pytest.mark.parametrize("get_python", [middle_python, old_python])
def test_contract_holds_on_older_torch(tmp_path, get_python):
    check_torch_contract(get_python(), "gloo", tmp_path)


def test_contract_calls_every_public_function():
    names = [name for name, _ in inspect.getmembers(torch_internals, inspect.isfunction)]
    source = SCRIPT.read_text()
    assert [name for name in names if name[0] != "_" and f"internals.{name}(" not in source] == []
