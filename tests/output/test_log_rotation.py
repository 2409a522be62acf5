"""Logs are stored once, stay within their limit, and keep their start and their end."""

import errno
import json
import re
import shutil
import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from harness import LAUNCHPAD, ROOT, require
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.host.disk_budget import get_disk_budget
from launchpad.record import log_store
from launchpad.record.cleanup import plan_cleanup
from launchpad.record.log_reader import read_logs, read_tail_bytes
from launchpad.record.log_store import MIN_NODE_BYTES, LogStore
from launchpad.record.run_directory import RunDirectory
from launchpad.record.writer import LogFile
from launchpad.schedulers.k8s.log_feed import LogFeed, send_logs

LIMIT_BYTES = 1024**2
ROTATION_NOTICE = "was rotated away here"


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(tmp_path)


@pytest.fixture
def store(run_directory, monkeypatch):
    monkeypatch.setattr(log_store, "MAX_RUN_BYTES", LIMIT_BYTES)
    store = LogStore()
    store.begin_attempt(run_directory, 0, 0)
    yield store
    store.close()


def read_text(run_directory, rank=None, attempt=None, tail=None):
    return "".join(read_logs(run_directory, rank, attempt, lambda: False, tail))


def write_rows(store, rank, row_indexes):
    for row_index in row_indexes:
        store.write_output(rank, 1, f"row {row_index} {'x' * 1000}\n".encode())


def find_row_indexes(text):
    return [int(index) for index in re.findall(r"row (\d+) x{1000}\n", text)]


def count_stored_bytes(run_directory):
    return sum(path.stat().st_size for path in run_directory.path.glob("attempt-*/*"))


def test_console_is_reconstructed_from_output_that_is_stored_once(store, run_directory):
    store.write_message(b"launchpad: started\n")
    store.write_output(1, 2, b"\r 10%")
    store.write_output(0, 1, b"first\n")
    store.write_marker(1, 2, "bar")
    store.write_output(1, 1, b"[rank1]: second\n")
    store.write_output(None, 1, b"of the command\n")
    store.write_output(1, 2, b"\r100%")
    store.write_marker(1, 2, "end")
    store.write_message(b"launchpad: done\n")
    expected_lines = [
        *("launchpad: started\n", "[rank 0] first\n", "[rank 1]  10%\n", "[rank 1] second\n"),
        *("of the command\n", "[rank 1] 100%\n", "launchpad: done\n"),
    ]
    assert read_text(run_directory) == "".join(expected_lines)
    assert read_text(run_directory, tail=2) == "".join(expected_lines[-2:])
    assert read_text(run_directory, tail=0) == ""
    assert (
        sum(
            path.read_bytes().count(b"first")
            for path in run_directory.get_attempt_directory(0).iterdir()
        )
        == 1
    )


def test_rotation_keeps_both_ends_and_all_output_of_a_quiet_rank(store, run_directory):
    write_rows(store, 1, range(20))
    write_rows(store, 0, range(5000))
    assert count_stored_bytes(run_directory) <= LIMIT_BYTES
    assert find_row_indexes(read_text(run_directory, rank=1)) == list(range(20))
    for text in (
        read_text(run_directory, rank=0),
        read_text(run_directory).split("[rank 1]")[-1][1010:],
    ):
        head, tail = map(find_row_indexes, text.split(ROTATION_NOTICE))
        assert head == list(range(head[0], head[-1] + 1)) and head[0] <= 1
        assert tail == list(range(tail[0], 5000)) and len(tail) > 500
    assert find_row_indexes(read_text(run_directory, tail=300)) == list(range(4700, 5000))
    assert find_row_indexes(
        read_tail_bytes(run_directory.get_rank_log(0, 0), 3000)[1].decode()
    ) == [
        4998,
        4999,
    ]


def test_limit_covers_all_attempts_and_those_of_an_earlier_process(store, run_directory):
    for attempt in range(1, 150):
        if attempt % 50 == 0:
            store.close()
            store = LogStore()
        store.begin_attempt(run_directory, attempt, 0)
        write_rows(store, 0, range(30))
        assert count_stored_bytes(run_directory) <= LIMIT_BYTES
    store.close()
    assert ROTATION_NOTICE in read_text(run_directory, attempt=1)
    assert find_row_indexes(read_text(run_directory, attempt=149))[-1] == 29


def test_save_that_needs_the_whole_disk_releases_the_logs(store, run_directory):
    write_rows(store, 0, range(900))
    get_disk_budget(run_directory.path).enforce_limit(
        pending_bytes=shutil.disk_usage(run_directory.path).total
    )
    assert count_stored_bytes(run_directory) <= MIN_NODE_BYTES
    row_indexes = find_row_indexes(read_text(run_directory, rank=0))
    assert (row_indexes[0], row_indexes[-1]) == (0, 899)


def test_exceeded_quota_releases_the_logs(store, run_directory, monkeypatch):
    write_rows(store, 0, range(900))
    with monkeypatch.context() as patch:
        patch.setattr("os.write", Mock(side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")))
        write_rows(store, 0, [900])
    store.enforce_limit()
    write_rows(store, 0, range(901, 1200))
    assert count_stored_bytes(run_directory) <= MIN_NODE_BYTES
    assert find_row_indexes(read_text(run_directory, rank=0))[-1] == 1199


def test_failed_write_is_reported_as_a_gap(store, run_directory, monkeypatch):
    write_rows(store, 0, [0])
    append = LogFile.append

    def append_unless_rank_log(file, data):
        return append(file, b"" if file.path.name.startswith("rank") else data)

    with monkeypatch.context() as patch:
        patch.setattr(LogFile, "append", append_unless_rank_log)
        write_rows(store, 0, range(1, 50))
    write_rows(store, 0, [50])
    for rank in (0, None):
        assert list(
            map(find_row_indexes, read_text(run_directory, rank).split(ROTATION_NOTICE))
        ) == [[0], [50]]
    assert len(list(run_directory.get_attempt_directory(0).glob("rank-0.log*"))) == 2


def test_resumed_attempt_of_format_1_keeps_its_console_log(tmp_path):
    run_directory = RunDirectory(
        shutil.copytree(ROOT / "tests" / "records" / "format-1", tmp_path / "run")
    )
    original_text, store = read_text(run_directory), LogStore()
    assert "[rank 1] attempt 1 starts after step 5" in original_text
    store.begin_attempt(run_directory, 1, 0)
    store.write_output(0, 1, b"resumed\n")
    store.close()
    assert read_text(run_directory) == original_text + "[rank 0] resumed\n"


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    rank=st.sampled_from([0, None]),
    batches=st.lists(
        st.tuples(st.integers(1, 200), st.integers(0, 300_000)), min_size=1, max_size=8
    ),
)
def test_followers_get_rows_once_and_in_order_across_rotation(
    tmp_path_factory, capsys, rank, batches
):
    run_directory, store = RunDirectory(tmp_path_factory.mktemp("run")), LogStore()
    store.node_count = 10**6  # for the smallest limit
    store.begin_attempt(run_directory, 0, 0)
    feed, remote_blocks = LogFeed(str(run_directory.path), rank, None, None), []
    state = SimpleNamespace(row_count=0, batches=list(batches))

    def receive_remotely(cut_offset):
        send_logs(feed.build_request(False))
        remote_blocks.extend(feed.decode_output([capsys.readouterr().out.encode()[:cut_offset]]))

    def write_next_batch():
        row_count, cut_offset = state.batches.pop()
        write_rows(store, 0, range(state.row_count, state.row_count + row_count))
        state.row_count += row_count
        receive_remotely(cut_offset)
        return bool(state.batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("launchpad.record.log_reader._POLL_INTERVAL_S", 0)
        local_text = "".join(read_logs(run_directory, rank, None, write_next_batch, None))
    receive_remotely(None)
    store.close()
    for text in (local_text, "".join(remote_blocks)):
        row_indexes = find_row_indexes(text)
        assert row_indexes == sorted(set(row_indexes))
        assert row_indexes[-1] == state.row_count - 1
        for run in filter(None, map(find_row_indexes, text.split(ROTATION_NOTICE))):
            assert run == list(range(run[0], run[-1] + 1))


def test_remote_tail_has_the_requested_line_count(store, run_directory, capsys):
    write_rows(store, 0, range(100))
    feed = LogFeed(str(run_directory.path), None, None, 7)
    send_logs(feed.build_request(False))
    text = "".join(feed.decode_output([capsys.readouterr().out.encode()]))
    assert find_row_indexes(text) == list(range(93, 100))


def test_job_that_prints_more_than_its_disk_holds_can_still_fill_it(workspace):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(shutil.which("unshare") and not subprocess.call([*unshare, "true"]), "user namespaces")
    script = workspace.write(
        "verbose.py",
        """
        for row_index in range(40_000):
            print("row", row_index, "x" * 1000)
        with open("export.bin", "wb") as file:
            file.write(bytes(30 * 1024**2))
        """,
    )
    shell = (
        "mkdir disk && mount -t tmpfs -o size=32m none disk && cd disk"
        ' && "$@" > /dev/null && "$1" logs && "$1" report --json > ../report'
    )
    command = (*unshare, "sh", "-c", shell, "sh", *LAUNCHPAD)
    text = workspace.cli("run", script, launchpad=command, check=True).stdout
    row_indexes = find_row_indexes(text)
    assert (row_indexes[0], row_indexes[-1], ROTATION_NOTICE in text) == (0, 39_999, True)
    assert len(json.loads((workspace.path / "report").read_text())["attempts"]) == 1


def test_diagnose_and_clean_treat_segments_as_one_log(store, run_directory, workspace):
    write_rows(store, 3, range(3000))
    store.write_output(3, 2, b"RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert len(list(run_directory.get_attempt_directory(0).glob("rank-3.log.*"))) > 1
    diagnosis = json.loads(
        workspace.cli("diagnose", run_directory.path, "--json", check=True).stdout
    )
    assert (diagnosis["cause"], diagnosis["ranks"]) == ("gpu-oom", [3])
    assert not [
        name for name in plan_cleanup(run_directory).retained_paths if name.startswith("attempt-")
    ]
