"""Which files a snapshot contains, and what is recorded about them."""

import os
import tarfile

import pytest
from code_snapshot.helpers import FakeAgent, commit_all, write_files

from launchpad.code_snapshot import selection
from launchpad.code_snapshot.git import GitState, read_git_state
from launchpad.code_snapshot.selection import LAUNCH_LIMITS, SelectionLimits
from launchpad.code_snapshot.snapshot import take_snapshot
from launchpad.record.report import build_report
from launchpad.spec.load import load_job


def list_snapshot(*arguments, limits=LAUNCH_LIMITS):
    snapshot = take_snapshot(load_job(arguments, {}), limits)
    return set(map(snapshot.get_name, snapshot.files)), snapshot.exceeded_limit


def test_data_outputs_and_environments_are_not_selected(project, monkeypatch):
    monkeypatch.setattr(selection, "DATA_ENTRY_COUNT", 50)
    code = {"scripts/train.py", "lib/a/b/c.py", "conf/model/big.yaml", "conf/a.json", "local.py"}
    other = ["venv/pyvenv.cfg", "venv/bin/x.py", "work/dump.py", ".x/y.py", "launchpad.yaml"]
    other += ["last/model.pt", "last/meta.yaml", "labels.json"]
    other += [f"images/{a}/{b}.yaml" for a in range(30) for b in range(10)]
    write_files(project, dict.fromkeys([*code, *other], "") | {".gitignore": "work/\nlocal.py\n"})
    (project / ".git").mkdir()
    monkeypatch.chdir("scripts")
    assert list_snapshot("train.py") == (code, None)


def test_other_repositories_in_a_home_directory_are_not_selected(project, monkeypatch):
    names = ["train.py", "models/net.py", "project/.git/HEAD", "project/other.py"]
    write_files(project.parent, dict.fromkeys(names, ""))
    monkeypatch.chdir(project.parent)
    assert list_snapshot("train.py") == ({"train.py", "models/net.py"}, None)


@pytest.mark.parametrize(
    ("limits", "expected_limit"),
    [
        (SelectionLimits(2, 100, 100), "2 files"),
        (SelectionLimits(100, 2, 100), "2 B of code"),
        (SelectionLimits(100, 100, 3), "3 directory entries"),
    ],
)
def test_past_a_limit_the_shallowest_files_are_selected(project, limits, expected_limit):
    write_files(project, dict.fromkeys(["train.py", "z.py", "a/deep.py"], "#"))
    assert list_snapshot("train.py", limits=limits) == ({"train.py", "z.py"}, expected_limit)


@pytest.mark.parametrize(
    ("files", "is_dirty"),
    [({}, False), ({"out/last.pt": ""}, False), ({"train.py": "#"}, True), ({"a/b.py": ""}, True)],
)
def test_git_state(project, files, is_dirty):
    write_files(project, {"train.py": ""})
    assert read_git_state(project, ()) == GitState(None, None)
    commit = commit_all(project)
    write_files(project, files)
    paths = [str(path) for path in project.rglob("*.py")]
    assert read_git_state(project, paths) == GitState(commit, is_dirty)


def test_archive_is_a_private_tar_file_of_the_project(project):
    write_files(project, {"train.py": "# a", "é b/net.py": "# b"})
    agent = FakeAgent("train.py")
    agent.start_attempt()
    path = build_report(agent.run_directory)["code"]["archive"]
    with tarfile.open(path) as archive:
        contents = {member.name: archive.extractfile(member).read() for member in archive}
    assert contents == {"train.py": b"# a", "é b/net.py": b"# b"}
    assert os.stat(path).st_mode & 0o777 == 0o600
