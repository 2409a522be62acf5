"""A hook that cannot be installed is reported once, by `run`, `wrap` and `doctor`."""

import json
import sys
from types import ModuleType

import pytest
from harness import blame, middle_python, old_python

from launchpad.probe.capabilities import DESCRIPTIONS, Hook

CHANGED_ACCELERATE = """
class Accelerator:
    def save_state(self, directory=None):
        return "saved"
"""


@pytest.fixture
def changed_environment(workspace):
    """Releases of accelerate with a renamed parameter, and of mmengine with moved modules."""
    for package in ("accelerate", "mmengine"):
        workspace.write(f"env/site-packages/{package}/__init__.py", "__version__ = '99.0'")
    workspace.write("env/site-packages/accelerate/accelerator.py", CHANGED_ACCELERATE)
    return {"PYTHONPATH": str(workspace.path / "env/site-packages")}


def get_statuses(workspace, *arguments, env=None):
    done = workspace.cli("doctor", "--json", "--skip-checks=all", *arguments, env=env, check=True)
    return {each["id"]: each["status"] for each in json.loads(done.stdout)["capabilities"]}


@pytest.mark.parametrize("command", ["run", "wrap"])
def test_a_run_warns_once_for_all_ranks_and_attempts(workspace, changed_environment, command):
    script = workspace.write(
        "train.py",
        """
        import os, sys
        sys.modules["_launchpad_probe.rank"].Probe.current.count_step()
        import mmengine
        from accelerate.accelerator import Accelerator
        print(Accelerator().save_state())
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), 9)
        """,
    )
    options = ("--nproc-per-node=2", "--no-standby") if command == "run" else ("--", sys.executable)
    run = workspace.start(command, *options, script, env=changed_environment)
    assert [cause for cause, _ in blame(run.finish())] == ["killed", None]
    warnings = {event["topic"]: event["text"] for event in run.events("warning")}
    expected_names = ("accelerate-saves", "mmengine-resume", "mmengine-saves")
    assert sorted(warnings) == [f"capability:{name}" for name in expected_names]
    assert len(run.events("warning")) == run.output.count("warning: capability") == 3
    assert "(accelerate 99.0)" in warnings["capability:accelerate-saves"]
    assert "no parameter 'output_dir'" in warnings["capability:accelerate-saves"]
    assert "does not exist" in warnings["capability:mmengine-saves"]
    assert "] saved" in run.output


def test_every_hook_installs_on_the_current_releases(workspace):
    statuses = get_statuses(workspace)
    assert statuses.pop("deepspeed-saves") in ("available", "not-installed")
    assert set(statuses.values()) == {"available"}, statuses
    # These are installed only once an attempt has started.
    untested = {"deepspeed-saves", "code-snapshot", "restart-verification"}
    assert set(DESCRIPTIONS) - set(statuses) <= untested


@pytest.mark.parametrize(
    ("get_python", "expected_unsupported"),
    [(middle_python, set()), (old_python, {"dcp-saves", "flight-recorder"})],
    ids=["middle", "old"],
)
def test_older_releases_lose_no_capability(workspace, get_python, expected_unsupported):
    statuses = get_statuses(workspace, "--python", get_python())
    assert set(statuses.values()) <= {"available", "not-installed", "unsupported"}, statuses
    assert {name for name in statuses if statuses[name] == "unsupported"} == expected_unsupported


def test_doctor_prints_lost_and_unknown_capabilities(workspace, changed_environment):
    workspace.write("env/site-packages/safetensors/__init__.py", "raise OSError('broken install')")
    arguments = ("doctor", "--skip-checks=all", "--python", old_python())
    lines = workspace.cli(*arguments, env=changed_environment, check=True).stdout.splitlines()
    rows = {
        words[1]: (words[0], words[2]) for line in lines if len(words := line.split(None, 2)) > 2
    }
    assert rows["accelerate-saves"][0] == rows["mmengine-resume"][0] == "lost"
    expected_reason = "import safetensors.torch raised OSError: broken install"
    assert rows["safetensors-saves"] == ("unknown", expected_reason)
    assert rows["torch-saves"][0] == "available"


@pytest.mark.parametrize(
    ("version", "since", "optional", "is_reported"),
    [
        ("2.10.0+cu128", "2.9", False, True),
        ("2.9.0a0", "2.9", False, True),
        ("1.13.1", "2.0", False, False),
        (None, "2.0", False, True),
        ("2.10.0", "0", True, False),
    ],
)
def test_only_a_required_hook_is_reported(monkeypatch, version, since, optional, is_reported):
    package, reports = ModuleType("framework"), []
    package.__version__ = version
    monkeypatch.setitem(sys.modules, "framework", package)
    hook = Hook("framework", "torch-saves", since, optional, lambda *report: reports.append(report))
    hook.install(lambda module: module.removed_function, package)
    assert "removed_function" in hook.failure_reason
    assert reports == [("torch-saves", hook.failure_reason)] * is_reported
