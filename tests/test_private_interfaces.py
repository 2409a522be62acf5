"""The private interfaces of Python, torch and the frameworks behave as the probe assumes.

That the hooked functions and their parameters exist is tested in test_capabilities.py.
"""

import json
import subprocess
import sys

import pytest
from harness import DEADLINE_S, SCRIPTS, middle_python, old_python


@pytest.mark.parametrize(
    ("get_python", "prefixes"),
    [
        (lambda: sys.executable, ("python", "torch", "current")),
        (middle_python, ("python", "torch")),
        (old_python, ("python", "torch")),
    ],
    ids=["current", "middle", "old"],
)
def test_private_interfaces_are_unchanged(tmp_path, monkeypatch, get_python, prefixes):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [get_python(), SCRIPTS / "private_interfaces.py", *prefixes]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=DEADLINE_S)
    results = json.loads(output.splitlines()[-1])
    assert {name.split("_")[1] for name in results} == set(prefixes)
    failures = [trace for trace in results.values() if trace]
    assert not failures, "\n".join(failures)
