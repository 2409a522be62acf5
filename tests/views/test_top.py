"""`launchpad top`, in tmux and in a pipe."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile

import pytest
from harness import LAUNCHPAD, ROOT, TOY, require, wait_for
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from views.simulated import build_live_status

from launchpad.record.rank_groups import group_ranks
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import RunWriter
from launchpad.views.top_layout import render_table
from launchpad.watchdog.observations import Sample
from launchpad.watchdog.step_rate import SaveTimer, StepRate

GB = 2**30
TOP = shlex.join([*LAUNCHPAD, "top"])


class Terminal:
    def __init__(self, workspace, socket):
        self._workspace, self._socket = workspace, socket
        self.tmux("new-session", "-d", "-x80", "-y24", "env PS1='$ ' bash --norc --noediting")

    def tmux(self, *arguments):
        env = {k: v for k, v in self._workspace.env.items() if k not in ("TMUX", "NO_COLOR")}
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *arguments]
        return subprocess.check_output(command, cwd=self._workspace.path, env=env, text=True)

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags)

    def wait_for(self, pattern):
        def search_screen():
            return re.search(pattern, self.screen(), re.M)

        return wait_for(search_screen, lambda: f"/{pattern}/ in\n{self.screen()}").string

    def wait_until_restored(self):
        modes = "#{alternate_on} #{cursor_flag}"
        wait_for(lambda: self.tmux("display", "-p", modes) == "0 1\n", "the first screen")
        self.type("clear; stty -a | tr ' ' '\\n' | grep -x -e echo -e icanon | xargs", "Enter")
        self.wait_for("^icanon echo$")


@pytest.fixture
def terminal(workspace):
    require(shutil.which("tmux"), "tmux")
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        terminal = Terminal(workspace, f"{directory}/tmux")
        yield terminal
        terminal.tmux("kill-server")


def test_top_follows_a_real_job_through_a_hang_to_its_end(launch, workspace, terminal):
    source = TOY.read_text().replace("args.steps + 1", "10**9").replace("next(batches)", "pace()")
    pace = """
def pace():
    time.sleep(0.1)
    while rank == 1 and os.path.exists("stop"):
        time.sleep(60)
"""
    workspace.write("train.py", source.replace("def inject_fault", f"{pace}\ndef inject_fault"))
    run = launch("--nproc-per-node=2", "--no-standby", "train.py")
    terminal.type(f"{TOP} {run.folder.id}", "Enter")
    screen = terminal.wait_for(r"^0 +\d+ +[1-9][\d.]* +\d+M .* train\.py:\d+")
    assert re.search(r"2 ranks +[\d.]+ steps/s", screen)
    terminal.wait_for(r"saved [\d.]+ s ago \(step \d+\)")
    (workspace.path / "stop").touch()
    screen = terminal.wait_for(
        r"^1 +\d+ +0 .* idle +pace train\.py:\d+\n +\^ holding up the others\n0 "
    )
    assert "rank 0 waits in all_reduce #" in screen
    (workspace.path / "stop").unlink()
    run.kill_rank(1)
    terminal.wait_for(r"1 restart\n(.*\n)+last failure: killed on rank 1")
    workspace.cli("cancel", "--now", check=True)
    terminal.wait_for(r"cancelled after(.*\n)+more: launchpad report")
    terminal.wait_until_restored()


def test_a_thousand_ranks_fit_any_window(large_run, terminal):
    terminal.type(f"COLUMNS=200 {TOP} {large_run}", "Enter")
    screen = terminal.wait_for(r"^750 .* load_shard .*reader\.py:31\n.*\n666 .*\n.*\n998 ranks ")
    assert all(word in screen for word in ("1,000 ranks", "99 restarts", "100%", "61.0G", "24.0G"))
    assert re.search(r"\x1b\[3\dm", terminal.screen("-e"))
    terminal.tmux("resize-window", "-x44", "-y14")
    terminal.wait_for(r"\Arun large(.*\n)+750 .*reader\.py:31\n(.*\n)+q quit.*\n\Z")
    terminal.tmux("resize-window", "-x5", "-y2")
    terminal.wait_for(r"\Arun")
    terminal.tmux("resize-window", "-x130", "-y30")
    terminal.wait_for("train_step train.py:88 in all_reduce #1042")
    terminal.type("a")
    terminal.wait_for(r"^0 .*\n1 (.*\n)+and 9\d\d more ranks")
    terminal.type("Down", "Down", "Down")
    terminal.wait_for(r"^RANKS.*\n1 ")
    terminal.type("q")
    terminal.wait_until_restored()


def test_ctrl_z_and_ctrl_c_restore_the_terminal_and_no_color_is_respected(large_run, terminal):
    terminal.type(f"NO_COLOR=1 {TOP} {large_run}", "Enter")
    terminal.wait_for("q quit")
    assert "\x1b" not in terminal.screen("-e")
    terminal.type("C-z")
    terminal.wait_for("Stopped")
    terminal.wait_until_restored()
    terminal.type("fg", "Enter")
    terminal.wait_for("q quit")
    terminal.type("C-c")
    terminal.wait_until_restored()
    assert "Traceback" not in terminal.screen("-S-50")


def test_a_queued_run_is_watched_until_it_starts(workspace, terminal):
    writer = RunWriter(RunDirectory(workspace.path / "run"))
    writer.record("submitted", command="train.py [red]x[/red] \x1b]0;title\x07y")
    terminal.type(f"{TOP} run", "Enter")
    terminal.wait_for(r"queued for .*\ntrain.py \[red\]x\[/red\] y\n(.*\n)+q quit")
    writer.record("run-started")
    terminal.wait_for("no rank is running yet")
    writer.close()
    terminal.wait_for("launchpad was killed")


def test_a_pipe_gets_one_plain_frame_or_json(workspace, large_run):
    frame = workspace.cli("top", large_run, env={"FORCE_COLOR": "1"}, check=True).stdout
    assert "\x1b" not in frame
    assert re.search(r"^750 (.*\n)+998 ranks .* waiting .*\n\Z", frame, re.M)
    status = json.loads(workspace.cli("top", large_run, "--json", check=True).stdout)
    assert (len(status["ranks"]), status["restarts"], status["groups"][0]["ranks"]) == (
        1000,
        99,
        [750],
    )
    assert status["groups"][-1]["state"] == "waits"
    assert "rank 750: " in workspace.cli("status", large_run, check=True).stdout
    old = workspace.cli("top", ROOT / "tests" / "records" / "format-1", check=True).stdout
    assert re.search(r"succeeded after [\d.]+ s +1 restart", old)


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"steps": 97, "ram_bytes": 13 * GB, "waiting_share": 0.5, "place": "a.py:2"}, None),
        ({"state": "stopped"}, "stopped by a signal"),
        ({"steps": 80}, "behind the others"),
        ({"waiting_share": 0.1}, "slow, and often waited for"),
        ({"ram_bytes": 20 * GB}, "more RAM than the others"),
        ({"gpu": {"percent": 90, "used_bytes": 70 * GB}}, "more GPU memory than the others"),
        ({"gpu": {"percent": 20, "used_bytes": 40 * GB}}, "GPU less busy than the others"),
    ],
)
def test_outlier_rank_is_listed_first(change, note):
    baseline = {
        "state": "running",
        "steps": 100,
        "steps_per_s": 1.0,
        "where": "step",
        "place": "a.py:1",
    }
    baseline |= {
        "ram_bytes": 12 * GB,
        "waiting_share": 0.7,
        "gpu": {"percent": 90, "used_bytes": 40 * GB},
    }
    ranks = [baseline | {"rank": rank} | (change if rank == 40 else {}) for rank in range(64)]
    groups = [(group.note, len(group.ranks)) for group in group_ranks({"ranks": ranks})]
    assert groups == ([(note, 1), (None, 63)] if note else [(None, 64)])


@given(st.integers(60, 200), st.integers(4, 40), st.lists(st.text(max_size=90), max_size=30))
def test_rows_fit_and_every_rank_is_accounted_for(width, height, names):
    live = build_live_status(40, 10**7, {})
    for rank, name in zip(live["ranks"], names, strict=False):
        rank.update(where=name, place=f"{name}/train.py:12")
    groups = list(map(vars, group_ranks(live)))
    lines, shown_count = render_table(groups, width, height, 0)
    assert shown_count and len(lines) <= height
    assert all(cell_len(line.plain) <= width and "\x1b" not in line.plain for line in lines)
    remaining_count = 40 - sum(len(group["ranks"]) for group in groups[:shown_count])
    assert not remaining_count or lines[-1].plain.startswith(f"and {remaining_count} more")


@pytest.mark.parametrize("step_s", [0.01, 0.7, 45])
@pytest.mark.parametrize("clock_skew_s", [0, -3600, 3600])
def test_step_rate_is_correct_for_fast_and_slow_steps_and_drops_at_a_stall(step_s, clock_skew_s):
    step_rate, rates = StepRate(10_000), {}
    for half_seconds in range(1, 800):
        steps = int(min(half_seconds / 2, 200) / step_s)
        stepped_at = 10_000 + steps * step_s
        sample = Sample(0, step_count=steps, stepped_at=stepped_at + clock_skew_s)
        step_rate.update([sample], 10_000 + half_seconds / 2, True)
        rates[half_seconds / 2] = step_rate.get_steps_per_s(0)
    assert (rates[150], rates[399]) == (pytest.approx(1 / step_s), 0)
    assert step_rate.last_work_at == pytest.approx(stepped_at, abs=1 if clock_skew_s else 1e-6)


def test_waiting_share_requires_enough_samples():
    step_rate, shares = StepRate(0), []
    for now in range(12):
        step_rate.update([Sample(0), Sample(1, waiting=now % 4 > 0)], now, True)
        shares.append([step_rate.get_waiting_share(rank) for rank in (0, 1)])
    assert (shares[3], shares[11]) == ([None, None], [0, 0.75])


def test_overlapping_saves_count_once_and_background_saves_are_excluded():
    timer = SaveTimer()
    for save, started_at in (("slow", 10), ("quick", 11), ("background", 12)):
        timer.begin_save(save, 5, started_at)
    timer.end_save("quick", 5, 13)
    timer.end_save("slow", 5, 15)
    timer.end_save("background", 9, 60)
    assert (timer.seconds, timer.ended_at) == (5, 15)
