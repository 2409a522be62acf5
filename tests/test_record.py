"""The run directory is private, readable after any kill, and never stops training."""

import json
import shutil
import subprocess
import sys

from harness import LAUNCHPAD, ROOT, TOY, blame, require
from hypothesis import given
from hypothesis import strategies as st

from launchpad.record.formatting import format_report, format_status
from launchpad.record.line_splitter import LineSplitter, strip_colour
from launchpad.record.report import build_report
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.text import strip_control_codes

FORMAT_1 = ROOT / "tests" / "records" / "format-1"


def test_run_directory_of_format_1_is_fully_readable(workspace):
    report = json.loads(workspace.cli("report", FORMAT_1, "--json", check=True).stdout)
    assert report["state"] == "succeeded"
    assert blame(report) == [("user-error", [1]), (None, [])]
    assert report["attempts"][1]["resumed_from"] == "/project/checkpoint.pt"
    assert report["goodput"]["is_exact"]
    assert "a bad batch" in workspace.cli("report", FORMAT_1, check=True).stdout
    assert "attempt 1 starts after step 5" in workspace.cli("logs", FORMAT_1, "--rank=1").stdout


def test_event_log_truncated_at_any_offset_is_readable(tmp_path):
    events = (FORMAT_1 / "events.jsonl").read_bytes()
    for length in range(0, len(events) - 2, 37):
        (tmp_path / "events.jsonl").write_bytes(events[:length])
        report = build_report(RunDirectory(tmp_path))
        assert report["state"] == "failed"
        assert "failed" in format_status(report)
        assert "failed" in format_report(report)


def test_a_newer_format_asks_for_an_upgrade(workspace):
    workspace.write("run/events.jsonl", '{"type": "run-started", "time": 1, "format": 999}\n')
    result = workspace.cli("status", "run")
    assert (result.returncode, "upgrade launchpad" in result.stderr) == (2, True)


def test_save_journal_is_stored_separately_and_merged_with_the_events(tmp_path):
    run_directory = RunDirectory(shutil.copytree(FORMAT_1, tmp_path / "run"))
    before = run_directory.read_all_events()
    for _ in range(2):
        writer = RunWriter(run_directory)
        assert not writer.has_backlog
        writer.record("checkpoint-journal", entry={"what": "new"})
        writer.close()
    assert run_directory.read_all_events()[: len(before)] == before
    added = [
        event["entry"]
        for event in run_directory.read_all_events()[len(before) :]
        if "entry" in event
    ]
    assert added == [{"what": "new"}] * 2
    assert '"new"' not in run_directory.event_log.read_text()
    assert all(event["type"] != "checkpoint-journal" for event in run_directory.read_events())


PIECES = ["a", "é", "\n", "\t", "\x07", "\x9b", "\x1b[2J", *(f"\x1b[{n}m" for n in range(12))]


@given(st.lists(st.sampled_from(PIECES), max_size=40))
def test_line_splitter_fast_paths_match_strip_control_codes(pieces):
    text = "".join(pieces) + "\n"
    assert strip_colour(LineSplitter().feed(text.encode())) == strip_control_codes(text)


def test_no_run_is_a_clear_error(workspace):
    for arguments in (["status"], ["logs", "nonsense"], ["cancel"], ["resume"], ["stacks"]):
        result = workspace.cli(*arguments)
        assert (result.returncode, "there is no run" in result.stderr) == (2, True)


def test_the_record_is_private_and_holds_no_secret(workspace):
    script = workspace.write("fail.py", "import sys\nsys.exit(sys.argv[2] != 'again')")
    arguments = ("--run-dir=runs", script, "--hf-token", "s3cr3t", "db=pg://me:s3cr3t@host/x")
    result = workspace.cli(
        "run", "--max-restarts=0", *arguments, env={"API_KEY": "s3cr3t"}, umask=0
    )
    (run_directory,) = (path for path in (workspace.path / "runs").iterdir() if path.name[0] != ".")
    assert "s3cr3t" not in result.stderr
    for path in (run_directory, *run_directory.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
        assert path.is_dir() or b"s3cr3t" not in path.read_bytes()
    assert "held a secret" in workspace.cli("resume", cwd="/").stderr
    workspace.cli("resume", "runs", "--", "--hf-token", "again", check=True)


def test_full_disk_does_not_stop_training_or_lose_the_result(workspace):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(shutil.which("unshare") and not subprocess.call([*unshare, "true"]), "user namespaces")
    wrapper = workspace.write(
        "noisy.py",
        f"""
        import os, runpy
        os.system("cat /dev/zero >> runs/filler 2> /dev/null")
        print("x" * 1_000_000)
        runpy.run_path({str(TOY)!r})
        """,
    )
    shell = (
        'mkdir runs && mount -t tmpfs -o size=1m none runs && "$@" && "$1" report --json >report'
    )
    options = ("--nproc-per-node=2", "--run-dir=runs", "--no-standby")
    command = (*unshare, "sh", "-c", shell, "sh", *LAUNCHPAD)
    result = workspace.cli("run", *options, wrapper, "--fault=kill", launchpad=command, check=True)
    assert "attempt 1 starts after step 5" in result.stdout
    report = json.loads((workspace.path / "report").read_text())
    assert (report["state"], blame(report)) == ("succeeded", [("killed", [1]), (None, [])])


def test_events_persist_after_a_kill_on_a_full_disk(workspace):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(shutil.which("unshare") and not subprocess.call([*unshare, "true"]), "user namespaces")
    script = workspace.write(
        "writes.py",
        """
        import os, pathlib
        from launchpad.record.run_directory import JOURNAL_EVENT, RunDirectory
        from launchpad.record.writer import LogFile, RunWriter

        run_directory = RunDirectory(pathlib.Path("run"))
        if not os.fork():
            writer, log = RunWriter(run_directory), LogFile(run_directory.get_rank_log(0, 0))
            for number in range(300):
                log.append(bytes(1_000_000))
                writer.record(("checkpoint", JOURNAL_EVENT)[number % 2], path="x" * 200)
            os._exit(0)
        os.wait()
        print(len(run_directory.read_all_events()), RunWriter(run_directory).has_backlog)
        """,
    )
    shell = 'mkdir run && mount -t tmpfs -o size=1m none run && exec "$@"'
    python = (*unshare, "sh", "-c", shell, "sh", sys.executable)
    assert workspace.cli(script, launchpad=python, check=True).stdout == "300 False\n"
