"""The script check fails for exactly the scripts that Python itself cannot start."""

import os
import py_compile
import subprocess
import sys
import zipapp
import zipfile

import pytest
from harness import old_python
from preflight.machines import write_files

from launchpad.errors import PreflightError
from launchpad.preflight.launch_checks import check_before_run
from launchpad.spec.job import JobSpec

FILES = {
    "good.py": "pass",
    "windows.py": b"\xef\xbb\xbfx = 1\r\nif x:\r\n    pass\r\n",
    "latin.py": b"# coding: latin-1\nname = '\xe9'\n",
    "undeclared.py": b"name = '\xe9'\n",
    "empty.py": b"",
    "broken.py": "x = 1\ndef f(:\n",
    "app/__main__.py": "pass",
    "library/__init__.py": "",
    "library/train.py": "pass",
    "library/broken.py": "def f(:",
    "space/inner/train.py": "pass",
    "grown/__init__.py": "__path__.append('library')",
    "hooked/__init__.py": "from . import hook",
    "hooked/hook.py": "import hooked; hooked.__path__.append('library')",
    "split.sh": b"#!/usr/bin/env -S true\r\n",
    "good.sh": "#!/bin/sh\ntrue",
    "windows.sh": b"#!/bin/sh\r\ntrue\r\n",
    "bare.sh": "true",
    "alien.sh": "#!/no/such/shell",
    "locked.txt": "#!/bin/sh",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    write_files(directory, FILES)
    for program in directory.glob("*.sh"):
        program.chmod(0o755)
    zipapp.create_archive(
        directory / "app", directory / "app.pyz", interpreter="/usr/bin/env python3"
    )
    with zipfile.ZipFile(directory / "data.zip", "w") as archive:
        archive.writestr("inner/__main__.py", "pass")
    py_compile.compile(directory / "good.py", directory / "good.pyc")
    return directory


def get_preflight_error(directory, script, python=sys.executable, env=os.environ, **options):
    try:
        check_before_run(JobSpec(script=script, cwd=directory, **options), python, env, None, print)
    except PreflightError as error:
        return f"{error}\n{error.fix}"
    return None


def can_start(command, directory):
    try:
        return subprocess.run(command, cwd=directory, capture_output=True).returncode == 0
    except OSError:
        return False


@pytest.mark.parametrize(
    "script",
    [
        *(
            "good.py",
            "windows.py",
            "latin.py",
            "undeclared.py",
            "empty.py",
            "broken.py",
            "good.pyc",
        ),
        *("absent.py", "app", "library", "app.pyz", "data.zip", "data.zip/inner"),
    ],
)
def test_file_check_agrees_with_python(project, script):
    assert (get_preflight_error(project, script) is None) == can_start(
        [sys.executable, script], project
    )


@pytest.mark.parametrize(
    "name",
    [
        *("good", "good.py", "absent", "app", "library", "library.train", "library.absent"),
        *(
            "library.broken",
            "space.inner.train",
            "grown.train",
            "hooked.train",
            "this",
            "__hello__",
            "library/train",
        ),
    ],
)
def test_module_check_agrees_with_python(project, name):
    is_runnable = can_start([sys.executable, "-m", name], project)
    assert (get_preflight_error(project, name, module=True) is None) == is_runnable


@pytest.mark.parametrize(
    "program",
    [
        "./good.sh",
        "good.sh",
        "./windows.sh",
        "./split.sh",
        "./bare.sh",
        "./alien.sh",
        "./locked.txt",
        "true",
        "no-such",
    ],
)
def test_program_check_agrees_with_exec(project, program):
    assert (get_preflight_error(project, program, no_python=True) is None) == can_start(
        [program], project
    )


def test_program_that_cannot_start_is_skipped_on_the_path(project, tmp_path):
    (tmp_path / "good.sh").symlink_to(project / "bare.sh")
    assert "#!" in get_preflight_error(
        project, "good.sh", env={"PATH": str(tmp_path)}, no_python=True
    )
    env = {"PATH": f"{tmp_path}:{project}"}
    assert subprocess.run(["good.sh"], env=env).returncode == 0
    assert get_preflight_error(project, "good.sh", env=env, no_python=True) is None


def test_scripts_that_torchrun_starts_differently_are_accepted(project):
    assert get_preflight_error(project, "-O", args=("good.py",)) is None
    assert get_preflight_error(project, "rank_${local_rank}.py") is None
    assert get_preflight_error(project, "good.py", run_path=True, no_python=True) is None
    assert (
        get_preflight_error(project, "absent.py", env={"PYTHON_EXEC": "/enter-container"}) is None
    )


def test_syntax_error_includes_its_location(project):
    assert "broken.py, line 2" in get_preflight_error(project, "broken.py")


def test_neither_the_script_nor_its_package_is_run_or_consumed(tmp_path):
    write_files(
        tmp_path, {"job/__init__.py": "open('ran', 'w')", "job/train.py": "open('ran', 'w')"}
    )
    os.mkfifo(tmp_path / "pipe.py")
    assert get_preflight_error(tmp_path, "job.train", module=True) is None
    assert get_preflight_error(tmp_path, "pipe.py") is None
    assert not (tmp_path / "ran").exists()


def test_control_characters_in_a_script_name_are_escaped(tmp_path):
    assert get_preflight_error(tmp_path, "a\x1b[2J\nb\udcff.py").startswith(
        "there is no a\\nb\\udcff.py"
    )


def test_jobs_output_encoding_does_not_corrupt_the_report(project):
    assert "line 2" in get_preflight_error(project, "broken.py", env={"PYTHONIOENCODING": "utf-16"})


def test_a_python_without_torch(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    assert "has no torch" in get_preflight_error(
        project, "good.py", str(tmp_path / "bin/python"), env={}
    )


def test_syntax_is_checked_by_the_jobs_python(project, tmp_path):
    python = old_python()
    write_files(tmp_path, {"walrus.py": "(x := 1)"})
    assert get_preflight_error(tmp_path, "walrus.py") is None
    assert "Python 3.7" in get_preflight_error(tmp_path, "walrus.py", python)
    assert [get_preflight_error(project, script, python) for script in ("good.py", "app.pyz")] == [
        None,
        None,
    ]
    assert get_preflight_error(project, "space.inner.train", python, module=True) is None
