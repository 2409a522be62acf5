"""A pipe or a file gets all of a job's output, unchanged, however slowly it is read."""

import re
import signal
import socket
import subprocess

import pytest
from harness import blame
from hypothesis import given
from hypothesis import strategies as st

from launchpad.spec.job import JobSpec
from launchpad.supervisor.runtime.file_output import insert_prefix
from launchpad.supervisor.runtime.line_prefix import choose_prefix

WRAP_SHELL = ("wrap", "--skip-checks=all", "--", "sh", "-c")
UNUSUAL_BYTES = b"\xff\xfe\x00\x1b[2J\x1b[31m a\r\nb\rc\n[rank0]: text\n\n"


def read_all(pipe):
    with pipe:
        return pipe.read()


def test_stdout_is_unchanged_and_stderr_only_gains_prefixes(launch, workspace):
    script = workspace.write(
        "pieces.py",
        f"""
        import os
        mark = os.environ["RANK"].encode()
        for piece_count in [10] * 200 + [3000]:
            for _ in range(piece_count):
                os.write(1, mark * 1000)
            os.write(1, b"\\n")
        if mark == b"1":
            os.write(1, {UNUSUAL_BYTES!r})
            os.write(2, b"\\x1b[2J\\xff\\r 10%\\r100%\\nno newline")
        """,
    )
    run = launch("--nproc-per-node=2", script, stdout=subprocess.PIPE)
    stdout = read_all(run.process.stdout)
    run.finish()
    assert stdout.count(UNUSUAL_BYTES) == 1
    assert sorted(stdout.replace(UNUSUAL_BYTES, b"").splitlines()) == [
        marker * length for marker in (b"0", b"1") for length in [10_000] * 200 + [3_000_000]
    ]
    expected_stderr = b"[rank 1] \x1b[2J\xff\r[rank 1]  10%\r[rank 1] 100%\n[rank 1] no newline\n"
    assert expected_stderr + b"launchpad: succeeded" in run.console.read_bytes()


def test_stalled_reader_blocks_the_ranks_without_a_hang_or_a_lost_row(launch, workspace):
    script = workspace.write(
        "rows.py",
        """
        import os
        for row_index in range(40_000):
            os.write(1, b"%s %d %s\\n" % (os.environb[b"RANK"], row_index, b"x" * 1000))
        open("finished", "w").close()
        """,
    )
    run = launch("--nproc-per-node=2", "--hang-timeout=3", script, stdout=subprocess.PIPE)
    run.pid_of(0)
    started_at = run.wait(lambda: run.folder.read_live_status().get("time"), "a heartbeat")
    run.wait(
        lambda: run.folder.read_live_status()["time"] > started_at + 7,
        "heartbeats under back pressure",
    )
    assert not (workspace.path / "finished").exists()
    rows = [line.split()[:2] for line in read_all(run.process.stdout).splitlines()]
    assert blame(run.finish()) == [(None, [])]
    assert not run.events("stall")
    for rank in (b"0", b"1"):
        assert [int(index) for writer, index in rows if writer == rank] == list(range(40_000))


def test_line_cut_by_a_kill_arrives_and_does_not_corrupt_the_next_attempt(workspace):
    script = workspace.write(
        "killed.py",
        """
        import os
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.write(1, b"complete\\ncut")
            os.kill(os.getpid(), 9)
        os.write(1, b"again\\nno newline")
        """,
    )
    stdout = workspace.cli("run", "--no-standby", script).stdout
    assert stdout == "complete\ncut\nagain\nno newline"


@pytest.mark.parametrize("action", ["read", "interrupt"])
def test_exit_waits_for_the_reader_until_a_signal(workspace, action):
    run = workspace.start(*WRAP_SHELL, "seq 100000", stdout=subprocess.PIPE)
    run.wait_for_output("waiting for the reader of stdout")
    assert run.report()["state"] == "succeeded"
    with run.process.stdout as pipe:
        if action == "read":
            assert pipe.read().split() == [b"%d" % number for number in range(1, 100_001)]
        else:
            run.process.send_signal(signal.SIGINT)
        run.finish(exit_code=0 if action == "read" else -signal.SIGINT)


def test_blocked_job_has_bounded_memory_and_can_be_cancelled(workspace):
    run = workspace.start(*WRAP_SHELL, "exec yes", stdout=subprocess.PIPE)
    with run.process.stdout:
        started_at = run.wait(lambda: run.folder.read_live_status().get("time"), "a heartbeat")
        run.wait(
            lambda: run.folder.read_live_status()["time"] > started_at + 1, "a second heartbeat"
        )
        (writer,) = (process for process in workspace.processes() if process.name() == "yes")
        assert writer.io_counters().write_chars < 10 * 1024**2
        run.process.terminate()
        assert run.finish(exit_code=143)["state"] == "cancelled"


def test_output_of_a_shell_trap_arrives_after_a_cancel(workspace):
    run = workspace.start(*WRAP_SHELL, "trap 'echo $((6 * 7)) rows; exit' TERM; seq 3; sleep 600")
    run.wait_for_output("\n3\n")
    run.process.terminate()
    run.finish(exit_code=143)
    assert "42 rows\n" in run.output


def test_closed_pipe_is_reported_once_and_the_job_finishes(workspace):
    run = workspace.start(*WRAP_SHELL, "seq 300000", stdout=subprocess.PIPE)
    run.process.stdout.close()
    run.finish()
    assert run.output.count("cannot write to stdout: Broken pipe") == 1
    assert "300000\n" in workspace.cli("logs", "-n3").stdout


def test_stdout_lost_to_a_full_disk_fails_the_run(workspace):
    with open("/dev/full", "wb") as full_device:
        run = workspace.start(*WRAP_SHELL, "echo result", stdout=full_device)
    assert run.finish(exit_code=1)["state"] == "failed"
    assert "output to stdout was lost: No space left on device" in run.output


def test_prompt_without_a_newline_reaches_the_reader(workspace):
    script = 'printf "name? "; read name; printf "hello $name"'
    run = workspace.start(*WRAP_SHELL, script, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert run.process.stdout.read(6) == b"name? "
    assert run.process.communicate(b"you\n")[0] == b"hello you"


def test_stdout_that_a_scheduler_collects_has_rank_prefixes(workspace):
    script = workspace.write("hello.py", "print('hello')")
    env = {"LAUNCHPAD_STDOUT_IS_LOG": "1"}
    assert workspace.cli("run", script, env=env, check=True).stdout == "[rank 0] hello\n"


def test_template_and_filters_have_torchruns_meaning(workspace):
    script = workspace.write("fruit.py", "print('apple\\npear\\nfig,date')")
    options = (
        *("--tee=1", "--log-dir=logs", "--duplicate-stdout-filters=app,g,,d"),
        "--log-line-prefix-template=${hostname}:${role_name}${rank}.${local_rank} ${other} ",
    )
    stdout = workspace.cli("run", *options, script, check=True).stdout
    prefix = f"{socket.gethostname()}:default0.0 ${{other}} "
    assert stdout == f"{prefix}apple\n{prefix}pear\n{prefix}fig,date\n"
    (filtered_log,) = workspace.path.glob("logs/*/attempt_0/filtered_stdout.log")
    assert filtered_log.read_text() == f"{prefix}apple\n{prefix}fig,date\n"


@pytest.mark.parametrize(
    ("template", "variable", "is_teed", "is_log", "expected_prefix"),
    [
        (None, "", False, False, ""),
        (None, "", False, True, "[rank 5] "),
        (None, "", True, False, "[default1]:"),
        (None, "$rank>", True, False, "5>"),
        ("$local_rank|", "$rank>", True, False, "1|"),
        ("$rank|", "", False, False, ""),
        ("$rank|", "", False, True, "5|"),
        ("", "", False, True, ""),
    ],
)
def test_prefix_depends_on_the_destination(template, variable, is_teed, is_log, expected_prefix):
    spec = JobSpec(script="train.py", log_line_prefix_template=template)
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": variable}
    assert choose_prefix(spec, 5, 1, is_teed=is_teed, is_log=is_log, env=env) == expected_prefix


@given(st.lists(st.text("ab\r\n", min_size=1).map(str.encode)))
def test_prefixes_add_no_other_change_however_output_is_split(chunks):
    output = b""
    for chunk in chunks:
        output += insert_prefix(b">", chunk, output[-1:] or b"\n")
    assert output == insert_prefix(b">", b"".join(chunks), b"\n")
    assert output.replace(b">", b"") == b"".join(chunks)
    assert not re.search(rb"(^|[\r\n])[ab]", output)
