"""Selects the job's Python interpreter, which may differ from launchpad's."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from launchpad.errors import LaunchpadError


def find_python(choice: str | None, env: Mapping[str, str]) -> str:
    """`--python`, else the active virtual environment, else torchrun's Python, else one with torch.

    Symlinks stay unresolved: a virtual environment's Python is one.
    """
    search_path = env.get("PATH", os.defpath)
    if choice is not None:
        expanded = os.path.expanduser(choice)
        executable = _find_python_in(Path(expanded, "bin")) or shutil.which(
            expanded, path=search_path
        )
        if executable is None:
            raise LaunchpadError(
                f"--python {choice} is not a program that can be run",
                fix="give the path of a Python, or of its environment's directory",
            )
        return os.path.abspath(executable)
    if env.get("VIRTUAL_ENV") and (active := _find_python_in(Path(env["VIRTUAL_ENV"], "bin"))):
        return active
    torchrun = shutil.which("torchrun", path=search_path)
    if torchrun and (python := _find_script_interpreter(Path(torchrun).absolute())):
        return python
    python = _find_python_in(search_path)
    if python and (_has_torch(Path(python)) or not importlib.util.find_spec("torch")):
        return os.path.abspath(python)
    return sys.executable


def _has_torch(python: Path) -> bool:
    """Check the installation's own packages, without the cost of starting the interpreter."""
    return any(python.parent.parent.glob("lib/python3*/*-packages/torch/__init__.py"))


def _find_python_in(search_path: Path | str) -> str | None:
    return shutil.which("python", path=search_path) or shutil.which("python3", path=search_path)


def _find_script_interpreter(program: Path) -> str | None:
    with program.open("rb") as file:
        interpreter = os.fsdecode(file.readline(4096)).removeprefix("#!").strip()
    if os.path.basename(interpreter).startswith("python") and shutil.which(interpreter):
        return interpreter
    # pyenv's shims, and environments whose path has a space, start through a shell.
    return _find_python_in(program.parent)
