"""Extracts the run directories in tests/records/7858e97 into a test's workspace."""

import json
import os
import re
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT

ARCHIVE_DIRECTORY = ROOT / "tests" / "records" / "7858e97"
FINAL_WEIGHT = float(sum(range(1, 13)))  # step N adds N to the weight


@dataclass(frozen=True)
class RecordedRun:
    project_directory: Path
    run_directory: Path
    original_report: dict
    original_logs: str


def extract_run(name, workspace):
    """Also selects the archive's state directory, which lists the run, for the workspace."""
    root = workspace.path.resolve()

    def relocate_paths(text):
        return text.replace("@ROOT@", str(root)).replace("@VENV@", sys.prefix)

    def relocate_link(member, _destination):
        return member.replace(linkname=relocate_paths(member.linkname), uid=None, gid=None)

    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.gz") as archive:
        archive.extractall(root, filter=relocate_link)
        members = [member for member in archive if member.isfile()]
    for member in members:
        path = root / member.name
        if re.search(rb"@(ROOT|VENV)@", path.read_bytes()):
            path.write_text(relocate_paths(path.read_text()))
            os.utime(path, (member.mtime, member.mtime))
    workspace.env["XDG_STATE_HOME"] = str(root / name / "state")
    project_directory = root / name / "project"
    (run_directory,) = project_directory.glob(".launchpad/2*")
    original_report = json.loads((root / name / "report.json").read_text())
    original_logs = (root / name / "logs.txt").read_text()
    return RecordedRun(project_directory, run_directory, original_report, original_logs)


def assert_resumed_to_success(workspace, run, checkpoint_name, output_name="out"):
    """The last attempt must have trained from step 8 to the weight of an uninterrupted run."""
    report = json.loads(workspace.cli("report", "--json", run.run_directory, check=True).stdout)
    assert report["state"] == "succeeded"
    last_attempt = report["attempts"][-1]
    assert last_attempt["resumed_step"] == 8
    assert last_attempt["resumed_from"].endswith(checkpoint_name)
    arguments = ("logs", run.run_directory, "--attempt", last_attempt["number"])
    log = workspace.cli(*arguments, check=True).stdout
    assert set(re.findall(rf"{output_name} starts after step (\d+)", log)) == {"8"}
    assert f"{output_name} ends with weight {FINAL_WEIGHT}" in log
    return report
