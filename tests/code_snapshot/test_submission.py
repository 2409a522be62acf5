"""Code snapshots that are taken at submission, and the migration of the earlier format."""

import json
import os
import shutil

import pytest
from code_snapshot.helpers import FakeAgent, write_files

from launchpad.code_snapshot import legacy, submission
from launchpad.code_snapshot.selection import SelectionLimits
from launchpad.errors import LaunchpadError
from launchpad.record.lookup import create_run
from launchpad.schedulers.submission import record_submission
from launchpad.spec.load import load_job


def submit(*arguments, run_directory=None):
    spec, run_directory = load_job(arguments, {}), run_directory or create_run(None)
    code = submission.snapshot_for_submission(spec, run_directory)
    record_submission(run_directory, "slurm", spec, None, code=code.event)
    return run_directory, code.messages


def submit_in_earlier_format(project, names):
    """Return the run directory, and the copy of the project in it."""
    run_directory, top = create_run(None), project.parents[1]
    copy = run_directory.path / "code" / project.relative_to(top)
    copy.mkdir(parents=True)
    for name in names:
        shutil.copy(project / name, copy / name)
    manifest = {"top": str(top), "project": str(project), "files": names}
    manifest["script"] = str(project / names[0])
    (run_directory.path / "snapshot.json").write_text(json.dumps(manifest))
    record_submission(run_directory, "slurm", load_job([names[0]], {}), None)
    return run_directory, copy


def test_first_attempt_runs_the_submitted_code_and_resume_the_current_code(project):
    write_files(project, {"train.py": "import net; print(__file__)", "net.py": "print('old')"})
    run_directory, messages = submit("train.py")
    assert messages == [f"took a snapshot of 2 files in {project}"]
    write_files(project, {"net.py": "print('new')", "extra.py": ""})
    assert submission.has_changed_since_snapshot(load_job(["train.py"], {}), run_directory)
    assert FakeAgent("train.py", run_directory=run_directory).run_attempt() == [
        "old",
        str(project / "train.py"),
    ]

    _, messages = submit("train.py", run_directory=run_directory)
    assert messages[-1].endswith("which has changed: extra.py (added), net.py (modified)")
    write_files(project, {"net.py": "print('newer')"})
    agent = FakeAgent("train.py", run_directory=run_directory)
    assert (agent.run_attempt()[0], agent.has_new_code) == ("new", True)
    assert not FakeAgent("train.py", run_directory=run_directory).has_new_code


def test_configuration_that_is_edited_while_the_job_starts(project):
    script = "print(open('a.yaml').read(), open('b.yaml').read())"
    write_files(project, {"train.py": script, "a.yaml": "1", "b.yaml": "1"})
    run_directory, _ = submit("train.py")
    write_files(project, {"a.yaml": "2"})
    agent = FakeAgent("train.py", run_directory=run_directory)
    agent.start_attempt()
    write_files(project, {"a.yaml": "3", "b.yaml": "3"})
    assert agent.read_output() == ["1", "3"]
    assert agent.messages[-1].endswith("read as they are now: b.yaml (modified)")


def test_oversized_project_is_rejected(project, monkeypatch):
    monkeypatch.setattr(submission, "SUBMIT_LIMITS", SelectionLimits(5, 100, 100))
    write_files(project, {f"{index}.py": "" for index in range(6)})
    with pytest.raises(LaunchpadError, match=r"too large.*more than 5 files"):
        submit("0.py")


def test_truncated_archive_is_an_error(project):
    write_files(project, {"train.py": "print('old')"})
    run_directory, _ = submit("train.py")
    os.truncate(next(run_directory.path.rglob("*.pax")), 515)
    with pytest.raises(LaunchpadError, match="archive is truncated"):
        FakeAgent("train.py", run_directory=run_directory).start_attempt()


def test_job_in_the_earlier_format_keeps_its_code_and_its_checkpoints(project):
    script = "import net; print(open(__file__[:-8] + 'out/last.pt').read())"
    write_files(project, {"train.py": script, "net.py": "print('old')", "data/a": ""})
    run_directory, copy = submit_in_earlier_format(project, ["train.py", "net.py"])
    write_files(copy, {"out/last.pt": "step-5"})
    (copy / "data").symlink_to(project / "data")
    write_files(project, {"net.py": "print('new')"})

    assert legacy.prepare_job(run_directory) == []
    assert FakeAgent("train.py", run_directory=run_directory).run_attempt() == ["old", "step-5"]
    assert (project / "out").resolve() == copy / "out"
    assert not (copy / "data").is_symlink()

    _, messages = submit("train.py", run_directory=run_directory)
    assert messages[-1].endswith("which has changed: net.py (modified)")
    assert legacy.prepare_job(run_directory) == []
    assert FakeAgent("train.py", run_directory=run_directory).run_attempt() == ["new", "step-5"]
    assert list(legacy.move_outputs(run_directory)) == []
    assert not (project / "out").is_symlink()
    assert (project / "out/last.pt").read_text() == "step-5"


def test_output_in_the_earlier_format_never_replaces_a_newer_file(project):
    write_files(project, {"train.py": ""})
    run_directory, copy = submit_in_earlier_format(project, ["train.py"])
    write_files(copy, {"result": "the job's"})
    write_files(project, {"result": "the user's"})
    os.utime(project / "result", (2**32, 2**32))
    assert "is another file" in next(legacy.move_outputs(run_directory))
    assert (project / "result").read_text() == "the user's"
