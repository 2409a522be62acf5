"""`launchpad clean`."""

import json
import os
import shutil
import time

import pytest
from harness import ROOT, TOY
from schedulers.conftest import FakeSlurm

from launchpad.record.cleanup import get_last_write_time, remove_record
from launchpad.record.lookup import create_run, get_index_directory, list_runs_in, register_run
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import RunWriter


def backdate_run(run_directory, days=40):
    for file in (run_directory.event_log, run_directory.live_file):
        if file.exists():
            os.utime(file, (time.time() - days * 86400,) * 2)
    return run_directory


def create_old_run(run_dir=None, days=40):
    run_directory = create_run(run_dir)
    shutil.copytree(ROOT / "tests/records/format-1", run_directory.path, dirs_exist_ok=True)
    return backdate_run(run_directory, days)


def list_files(path):
    return sorted(
        str(p.relative_to(path)) for p in path.rglob("*") if p.is_symlink() or p.is_file()
    )


def run_clean(workspace, *args):
    return workspace.cli("clean", *args, check=True).stdout


def test_record_of_a_real_run_is_removed_except_for_checkpoints(here):
    run_directory = RunDirectory(here.path / "runs" / "first")
    run_directory.get_attempt_directory(0).mkdir(parents=True)
    job = ("--nproc-per-node=2", "--no-standby", "--hang-timeout=2", TOY, "--fault=hang")
    here.cli(
        "run",
        *job,
        env={"LAUNCHPAD_RUN": str(run_directory.path)},
        cwd=run_directory.get_attempt_directory(0),
        check=True,
    )
    output = run_clean(here, "--run-dir=runs", "--older-than=0", "--yes")
    assert "but not what launchpad did not write" in output
    remaining = [name for name in list_files(run_directory.path) if "/.launchpad/" not in name]
    assert remaining == ["attempt-0/checkpoint.pt"]
    assert os.listdir(get_index_directory()) == []


def test_default_is_a_dry_run_limited_to_old_runs_of_the_working_directory(here):
    old, new, elsewhere = (
        create_old_run(),
        create_old_run(days=29),
        create_old_run(here.path / "other"),
    )
    (get_index_directory() / "gone").symlink_to(here.path / "gone")
    backup = here.write(".launchpad/.checkpoints-30ea7d47/kept/d829", "weights")
    before = list_files(here.path)
    output = run_clean(here)
    assert f"would remove {old.path}" in output
    assert "1 link to deleted directories; keeping 1 run newer than 30d" in output
    assert list_files(here.path) == before

    run_clean(here, "--yes")
    assert (old.path.exists(), backup.exists()) == (False, True)
    assert sorted(os.listdir(get_index_directory())) == sorted([new.id, elsewhere.id])
    run_clean(here, "--all", "-y")
    assert list_runs_in(get_index_directory()) == [new]
    assert json.loads(run_clean(here, new.id, "--json", "-y"))["runs"][0]["bytes"] > 1000
    assert not new.path.exists()


@pytest.mark.parametrize("args", [["--older-than=7"], ["--older-than=soon"], ["."], ["nonesuch"]])
def test_invalid_arguments_remove_nothing(here, args):
    run_directory = create_old_run()
    result = here.cli("clean", "--yes", *args)
    assert (result.returncode, "fix:" in result.stderr, run_directory.event_log.exists()) == (
        2,
        True,
        True,
    )


def test_live_or_just_resumed_run_is_not_removed(here):
    run_directory = create_old_run()
    writer = RunWriter(run_directory)
    written_at = get_last_write_time(backdate_run(run_directory))
    assert "it is queued or running" in run_clean(here, "--yes")
    with pytest.raises(BlockingIOError):
        remove_record(run_directory, written_at)
    writer.record("run-resumed")
    writer.close()
    with pytest.raises(BlockingIOError):
        remove_record(run_directory, written_at)
    assert run_directory.get_rank_log(0, 0).exists()


def test_symlinks_are_not_followed_and_foreign_directories_are_not_modified(here):
    outside, run_directory = create_old_run(here.path / "outside"), create_old_run()
    (get_index_directory() / outside.id).unlink()
    shutil.rmtree(run_directory.get_attempt_directory(0))
    run_directory.get_attempt_directory(0).symlink_to(outside.get_attempt_directory(0))
    (run_directory.path.parent / "linked").symlink_to(outside.path)
    register_run(RunDirectory(run_directory.path.parent / "linked"))
    foreign = here.write(".launchpad/theirs/events.jsonl", '{"type": "loss", "time": 1}\n')
    before = list_files(outside.path)
    for args in (["--all"], ["linked"], [".launchpad/linked"], ["--run-dir=.launchpad"]):
        assert "linked: it is a link" in run_clean(here, *args, "--older-than=0", "--yes")
    assert (list_files(outside.path), foreign.exists()) == (before, True)
    assert list_files(run_directory.path) == ["attempt-0"]


def test_live_slurm_job_and_script_output_in_a_legacy_code_snapshot_are_retained(here):
    slurm = FakeSlurm(here)
    for name in ("train.py", "models/net.py", "out/config.yaml", "data/big.bin"):
        here.write(name, "before")
    here.cli("submit", "--on=slurm", "train.py", check=True)
    (run_directory,) = map(backdate_run, list_runs_in(get_index_directory()))
    slurm.set_state(job={"JobState": "PENDING"})
    assert "it is queued or running" in run_clean(here, "--yes")
    slurm.set_state(error="slurm_load_jobs error: Unable to contact slurm controller")
    assert "cannot determine whether it has ended" in run_clean(here, "--yes")

    project, names = here.path.resolve(), ["train.py", "models/net.py", "out/config.yaml"]
    code = run_directory.path / "code" / project.name
    for name in names:
        here.write(code / name, "before")
    (code / "data").symlink_to(project / "data")
    manifest = {"top": str(project.parent), "project": str(project), "files": names}
    (run_directory.path / "snapshot.json").write_text(json.dumps(manifest))
    for name in ("last.pt", "models/step-5/model.py", "out/config.yaml", "__pycache__/a.pyc"):
        here.write(code / name, "saved")
    os.utime(code / "out/config.yaml", (time.time() + 1,) * 2)
    (code / "best.pt").symlink_to("last.pt")
    slurm.set_state(job={"JobState": "NODE_FAIL"})
    run_clean(here, "--yes")
    assert os.listdir(run_directory.path) == ["code"]
    assert list_files(code) == ["best.pt", "last.pt", "models/step-5/model.py", "out/config.yaml"]
    assert len(list_files(run_directory.path)) == 4
    assert (here.path / "data/big.bin").exists()
