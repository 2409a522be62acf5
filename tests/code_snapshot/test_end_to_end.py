"""Edits between the attempts of real runs."""

import json
import os
import re
import sys

import pytest
from code_snapshot.helpers import commit_all
from harness import TOY, free_port

SCRIPT = f"""
import multiprocessing, os, runpy, sys, time
import objective

def report(role):
    import late
    print('RESULT', role, objective.NAME, late.NAME, __file__, flush=True)

if __name__ == '__main__':
    if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0':
        report('rank')
        for method in ('spawn', 'forkserver'):
            child = multiprocessing.get_context(method).Process(target=report, args=[method])
            child.start()
            child.join()
    runpy.run_path({str(TOY)!r}, run_name='__main__')
"""
TORCHRUN = os.path.join(os.path.dirname(sys.executable), "torchrun")


@pytest.fixture
def project(workspace):
    workspace.write("train.py", SCRIPT)
    workspace.write("run.sh", f'exec {TORCHRUN} --standalone "$(dirname "$0")/train.py" "$@"')
    for name in ("objective.py", "late.py"):
        workspace.write(name, "NAME = 'old'")
    return workspace.path


def edit_project(workspace):
    workspace.write("train.py", SCRIPT.replace("RESULT", "RESULT edited"))
    workspace.write("run.sh", "exit 1")
    for name in ("objective.py", "late.py"):
        workspace.write(name, "NAME = 'new'")


def restart_after_edit(workspace, run):
    edit_project(workspace)
    run.kill_rank(0)
    run.wait_for_event("attempt-started", attempt=1)
    (workspace.path / "go").touch()
    return run.finish()


def assert_original_code_ran(run, project):
    results = re.findall(r"RESULT (.*) (\S+)", run.output)
    assert [text for text, _ in results] == ["rank old old", "spawn old old", "forkserver old old"]
    assert {os.path.normpath(path) for _, path in results} == {str(project / "train.py")}


def test_restart_from_standby_runs_the_original_code(workspace, project):
    commit = commit_all(project)
    run = workspace.launch("train.py", "--hold-at=7")
    run.wait_for_output("holding")
    run.wait_for_standby()
    report = restart_after_edit(workspace, run)
    assert_original_code_ran(run, project)
    assert report["attempts"][1]["from_standby"]
    assert (report["code"]["git_commit"], report["code"]["git_dirty"]) == (commit, False)
    assert report["attempts"][1]["code_changes"] == {
        "restored": dict.fromkeys(("late.py", "objective.py", "train.py"), "modified"),
        "not_restored": {"run.sh": "modified"},
    }
    assert f"git: {commit}, clean" in workspace.cli("report", check=True).stdout
    workspace.cli("clean", run.folder.id, "--yes", check=True)
    assert not run.folder.path.exists()


def test_wrapped_command_runs_the_original_code(workspace, project):
    run = workspace.start("wrap", "--", "bash", "run.sh", "--hold-at=7")
    run.wait_for_output("holding")
    restart_after_edit(workspace, run)
    assert_original_code_ran(run, project)


def test_each_node_runs_the_original_code_of_one_shared_snapshot(workspace, project):
    options = ("--no-standby", "--nodes=2", "--master-addr=127.0.0.1")
    options += (f"--master-port={free_port()}",)
    runs = [
        workspace.launch(*options, f"--node-rank={node}", "train.py", "--hold-at=7")
        for node in range(2)
    ]
    runs[0].wait_for_output("holding")
    restart_after_edit(workspace, runs[0])
    assert runs[1].process.wait(timeout=60) == 0
    for run in runs:
        assert_original_code_ran(run, project)
    assert runs[0].output.count("late.py (modified)") == 1
    archives = runs[0].folder.path.glob("code-snapshot/0/*.pax")
    assert len([path for path in archives if "-node-" not in path.name]) == 1


def test_resume_takes_the_current_code_and_names_the_changes(workspace):
    workspace.write("train.py", "import objective")
    workspace.write("objective.py", "raise SystemExit(1)")
    assert workspace.cli("run", "--no-standby", "--max-restarts=0", "train.py").returncode == 1
    workspace.write("objective.py", "print('fixed')")
    resumed = workspace.cli("resume", check=True)
    assert "fixed" in resumed.stdout
    assert "current code, which has changed: objective.py (modified)" in resumed.stderr
    report = json.loads(workspace.cli("report", "--json").stdout)
    assert report["code"]["changes"] == {"objective.py": "modified"}
