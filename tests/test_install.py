"""launchpad installed in its own environment, supervising a job in a different environment."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, TOY, Workspace, blame, old_python, plain_torchrun, require
from installation import create_environment, find_dependencies, install_launcher

NOBODY = 65534
WRAPPED_JOB = ROOT / "tests/wrap/scripts/job.py"


def create_public_directory():
    """Unlike pytest's own directories, another user can reach this one. Its name has a space."""
    directory = tempfile.TemporaryDirectory(prefix="launchpad test ")
    os.chmod(directory.name, 0o777)
    return directory


@pytest.fixture(scope="module")
def install_directory():
    with create_public_directory() as directory:
        yield Path(directory)


@pytest.fixture(scope="module")
def wheel_launcher(install_directory):
    return install_launcher(install_directory / "from-wheel", ROOT)


def read_weights(directory):
    """Return the raw bytes of the only tensor in toy.py's last checkpoint."""
    with zipfile.ZipFile(directory / "checkpoint.pt") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data/0"))
        return archive.read(name)


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    plain_torchrun(TOY, cwd=directory)
    return read_weights(directory)


@pytest.fixture
def job_environment(workspace):
    """An environment with torch, and with neither launchpad nor a `torchrun` program."""
    directory = workspace.path / "job-environment"
    distributions = find_dependencies(["numpy", *importlib.metadata.requires("torch")])
    create_environment(directory, [importlib.metadata.distribution("torch"), *distributions])
    (directory / "bin/torchrun").unlink()
    workspace.env["PATH"] = f"{directory / 'bin'}:{os.defpath}"
    del workspace.env["VIRTUAL_ENV"]
    return directory


@pytest.fixture
def workspace():
    with create_public_directory() as directory:
        workspace = Workspace(Path(directory))
        yield workspace
        workspace.close()


def test_wheel_contains_the_templates_and_a_pep_829_hook_without_torch(wheel_launcher):
    (site_packages,) = wheel_launcher.parent.parent.glob("lib/python*/site-packages")
    assert (site_packages / "launchpad/templates").is_dir()
    assert (site_packages / "launchpad-wrap.start").exists()
    assert not [*site_packages.glob("launchpad*.pth"), *site_packages.glob("torch")]
    requirements = next(site_packages.glob("torch_launchpad-*/METADATA")).read_text().splitlines()
    assert "Requires-Dist: torch" in requirements


def test_git_url_install_recovers_from_a_kill_with_identical_weights(
    workspace, install_directory, job_environment, expected_weights
):
    require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    launcher = install_launcher(install_directory / "from-git", f"git+{ROOT.as_uri()}")
    options = ("--nproc-per-node=2", "--no-standby")
    run = workspace.launch(*options, TOY, "--fault=kill", launchpad=[launcher])
    report = run.finish()
    assert blame(report) == [("killed", [1]), (None, [])]
    assert report["attempts"][1]["resumed_step"] == 5
    assert run.events("run-started")[0]["python"] == str(job_environment / "bin/python")
    assert read_weights(workspace.path) == expected_weights


def test_wheel_install_recovers_from_a_kill_and_a_hang_as_an_ordinary_user(
    workspace, wheel_launcher, job_environment, expected_weights
):
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    try:
        command = [wheel_launcher.with_name("python"), "-c", "import psutil"]
        can_run_python = not subprocess.call(command, cwd="/", **user)
    except PermissionError:
        can_run_python = False
    require(can_run_python, "a Python that another user can run")

    script = shutil.copy(TOY, workspace.path)
    faults = ("--hold-at=7", "--fault=hang", "--fault-step=12", "--fault-attempts=2", "--workers=1")
    options = {"launchpad": [wheel_launcher], "env": {"HOME": "/nonexistent"}, **user}
    run = workspace.launch("--nproc-per-node=2", "--hang-timeout=5", script, *faults, **options)
    run.wait_for_standby()
    run.kill_rank(0)
    run.wait_for_output("holding in attempt 1")
    (workspace.path / "go").touch()
    assert blame(run.finish()) == [("killed", [0]), ("rank-stalled", [1]), (None, [])]
    assert read_weights(workspace.path) == expected_weights
    assert "py-spy" not in run.output
    status = workspace.cli("status", "--json", check=True, **options)
    assert json.loads(status.stdout)["attempts"][1]["from_standby"]


def test_jobs_pythonpath_does_not_shadow_the_launchers_dependencies(workspace, wheel_launcher):
    workspace.write("packages/typer.py", "raise ImportError('built for another Python')")
    env = {"PYTHONPATH": str(workspace.path / "packages")}
    workspace.cli("--version", launchpad=[wheel_launcher], env=env, check=True)


def wrap_command(workspace, launcher, script):
    shutil.copy(WRAPPED_JOB, workspace.path)
    return workspace.start("wrap", "--", "sh", "-c", script, launchpad=[launcher])


@pytest.mark.usefixtures("job_environment")
def test_wrap_needs_no_launchpad_in_the_jobs_environment(workspace, wheel_launcher):
    run = wrap_command(workspace, wheel_launcher, "python job.py --spawn fork --faults kill")
    assert blame(run.finish()) == [("killed", [1]), (None, [])]
    assert "out finished with 17.50792694091797" in run.output


@pytest.mark.usefixtures("job_environment")
def test_healthy_job_that_overwrites_pythonpath_succeeds_with_a_warning(workspace, wheel_launcher):
    run = wrap_command(workspace, wheel_launcher, "PYTHONPATH=. python job.py --spawn fork; true")
    assert run.finish()["state"] == "succeeded"
    assert run.output.count("did not load launchpad's probe") == 1


@pytest.mark.parametrize("stack", ["new", "old"])
def test_failed_job_that_overwrites_pythonpath_fails_the_run_until_the_hook_is_copied(
    workspace, wheel_launcher, job_environment, stack
):
    if stack == "old":
        options = ("--clear", "--without-pip", "--system-site-packages")
        subprocess.run([old_python(), "-m", "venv", *options, job_environment], check=True)
    script = "export PYTHONPATH=.; python job.py --spawn fork --faults raise; echo done"
    run = wrap_command(workspace, wheel_launcher, script)
    assert "job.py --spawn fork --faults raise` exited with" in run.finish(exit_code=1)["reason"]

    suggested_command = re.search(r"hook once: (cp .*)", run.output)[1]
    assert str(job_environment) in suggested_command
    subprocess.run(suggested_command, shell=True, check=True)
    assert [*job_environment.glob("lib/*/site-packages/launchpad_wrap.py")]
    shutil.rmtree(workspace.path / "out")
    run = wrap_command(workspace, wheel_launcher, script)
    assert blame(run.finish()) == [("user-error", [1]), (None, [])]
