"""How scripts/setup treats unsupported interpreters and stale environments."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT, old_python


@pytest.fixture
def run_setup(workspace):
    """Run a copy of the script. pip is a stub, so that nothing is downloaded."""
    shutil.copytree(ROOT / "scripts", workspace.path / "scripts")
    workspace.write("pyproject.toml", "")
    workspace.write("stubs/pip/__init__.py", "")
    workspace.write("stubs/pip/__main__.py", "import sys; print('pip', *sys.argv[1:])")
    workspace.write("stubs/ensurepip.py", "")
    workspace.env.pop("LAUNCHPAD_VENV", None)
    workspace.env |= {"PYTHON": sys.executable, "PYTHONPATH": str(workspace.path / "stubs")}
    return lambda **env: workspace.cli(launchpad=["scripts/setup"], env=env)


def create_old_environment(directory):
    subprocess.run([old_python(), "-m", "venv", "--without-pip", directory], check=True)
    (directory / "users-file").touch()


def test_old_python_is_rejected_before_anything_is_created(run_setup, workspace):
    result = run_setup(PYTHON=old_python())
    assert result.returncode == 2
    assert "requires Python 3.15 or newer" in result.stderr and "is Python 3.7" in result.stderr
    assert not (workspace.path / ".venv").exists()


def test_stale_default_environment_is_moved_and_replaced(run_setup, workspace):
    create_old_environment(workspace.path / ".venv")
    result = run_setup()
    assert result.stdout == f"{workspace.path}/.venv\n", result.stderr
    assert "pip install" in result.stderr and "torch==" not in result.stderr
    assert (workspace.path / ".venv/bin/python").samefile(sys.executable)
    assert len([*workspace.path.glob(".venv.old-*/users-file")]) == 1
    assert run_setup().stderr == ""


def test_stale_environment_that_the_user_named_is_left_in_place(run_setup, workspace):
    create_old_environment(workspace.path / "training")
    result = run_setup(LAUNCHPAD_VENV=str(workspace.path / "training"))
    assert result.returncode == 2 and "change LAUNCHPAD_VENV" in result.stderr
    assert (workspace.path / "training/users-file").exists()
