"""Terminal output while a job runs: progress bars, the debugger and control codes."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import tty

import pyte
import pytest
from harness import wait_for
from hypothesis import given
from hypothesis import strategies as st

from launchpad.record.line_splitter import LineSplitter


class Terminal:
    def __init__(self):
        self.master, self.device = pty.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("HHHH", 60, 200, 0, 0))
        os.set_blocking(self.master, False)
        self.screen = pyte.Screen(200, 60)
        self.stream = pyte.ByteStream(self.screen)
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)

    def read_screen(self):
        try:
            while data := os.read(self.master, 1 << 16):
                self.stream.feed(data)
        except BlockingIOError:
            pass
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, pattern):
        wait_for(
            lambda: re.search(pattern, self.read_screen()),
            lambda: f"/{pattern}/ in\n{self.read_screen()}",
        )


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.master)
    os.close(terminal.device)


PROGRESS_BAR_SCRIPT = """
import os, time, tqdm
for step in tqdm.trange(10, mininterval=0):
    while step == 5 and not os.path.exists("go"):
        time.sleep(0.05)
print("after the bar")
"""


def test_each_rank_has_one_live_bar_on_a_terminal(launch, workspace, terminal):
    script = workspace.write("bars.py", PROGRESS_BAR_SCRIPT)
    run = launch("--nproc-per-node=2", script, env={"TERM": "xterm"}, **terminal.streams)
    terminal.wait_for(r"\[rank \d\] +50%.*\n\[rank \d\] +50%")
    (workspace.path / "go").touch()
    terminal.wait_for("succeeded")
    run.finish()
    assert sorted(re.findall(r"\[rank (\d)\] +(\d+)%", terminal.read_screen())) == [
        ("0", "100"),
        ("1", "100"),
    ]


def test_breakpoint_works_and_is_never_a_hang(launch, workspace, terminal):
    script = workspace.write("debug.py", "answer = 41\nbreakpoint()\nprint('answer', answer)")
    run = launch("--hang-timeout=2", script, env={"TERM": "xterm"}, **terminal.streams)
    terminal.wait_for(r"\[rank 0\] \(Pdb\)")
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(5)
    os.write(terminal.master, b"answer += 1\nc\n")
    terminal.wait_for("answer 42")
    assert len(run.finish()["attempts"]) == 1


def test_debugger_listing_starts_each_line_in_column_0(launch, workspace, terminal):
    script = workspace.write("debug.py", "first = 1\nsecond = 2\nbreakpoint()\nthird = 3\n")
    run = launch(script, env={"TERM": "xterm"}, **terminal.streams)
    terminal.wait_for(r"\[rank 0\] \(Pdb\)")
    os.write(terminal.master, b"l\n")
    terminal.wait_for(r"\[EOF\]\n\[rank 0\] \(Pdb\)")
    assert re.search(
        r"\n\[rank 0\] \(Pdb\) l\n\[rank 0\] +1\s+first = 1\n\[rank 0\] +2\s+second",
        terminal.read_screen(),
    )
    os.write(terminal.master, b"c\n")
    run.finish()


def test_terminal_in_raw_mode_gets_carriage_returns_and_no_control_codes(workspace, terminal):
    tty.setraw(terminal.device)
    script = r"printf 'one\n\033]0;title\007\033[2Jtwo\n'"
    arguments = ("wrap", "--skip-checks=all", "--", "sh", "-c", script)
    assert workspace.start(*arguments, **terminal.streams).process.wait() == 0
    assert re.search(r"one\ntwo\n", terminal.read_screen())
    assert terminal.screen.title == ""


def test_suspended_terminal_does_not_block_the_job(workspace, terminal):
    arguments = ("wrap", "--skip-checks=all", "--", "sh", "-c", "seq 4000000")
    workspace.start(*arguments, stdout=terminal.device).finish()
    assert workspace.cli("logs", "-n3").stdout.startswith("4000000\n")


def split_lines(*chunks):
    splitter = LineSplitter()
    return "".join(map(splitter.feed, chunks)) + splitter.flush()


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"a\r\nb\r\n", "a\nb\n"),
        (b"\r 10%\r 50%\r100%\n", "100%\n"),
        (b"\r outer\n\r in 1\x1b[A\n\r in 2\x1b[A\r outer 2\n", " outer 2\n"),
        (b"\x1b[31mred\n", "\x1b[31mred\x1b[0m\n"),
    ],
)
def test_bars_end_in_their_last_state(raw, expected):
    assert split_lines(raw) == expected


@given(st.text("aé€ \r\n").map(str.encode), st.integers(1, 5))
def test_result_is_independent_of_chunk_size(raw, chunk_size):
    assert split_lines(
        *(raw[offset : offset + chunk_size] for offset in range(0, len(raw), chunk_size))
    ) == split_lines(raw)


@given(st.lists(st.binary() | st.sampled_from([b"\x1b[", b"\x1b]0;", b"\x1b[A", b"2J", b"\n"])))
def test_control_codes_are_removed_from_any_input(chunks):
    assert not re.search(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[0-9;:]*m", "", split_lines(*chunks))
    )
