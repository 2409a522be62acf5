"""The messages of torch's nccl2 backend, and its watchdog's abort on Python 3.14+."""

import subprocess
import sys

import pytest

from launchpad.diagnosis.attempt_diagnosis import diagnose_attempt, find_fatal_line
from launchpad.diagnosis.evidence import AttemptEvidence, RankExit

PREFIX = "[rank{rank}]:[E101 10:00:00.000000000 {file}.cpp:1] [TC][rank={rank}][name=0] "
TIMEOUT = ("WorkNCCL", "Operation timed out after 600100 ms")
DUMP = (
    "ProcessGroupNCCL",
    "Waiting 15000ms for health check and flight recorder dump before aborting",
)
ABORT = (
    "ProcessGroupNCCL",
    "Aborting process on rank {rank} due to timeout - timeout watchdog detected operation timeout",
)
ABORT_FROM_NATIVE_THREAD = """
import ctypes, time
libc = ctypes.CDLL(None)
def wait_in_collective():
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None); time.sleep(60)
wait_in_collective()
"""


def format_log(rank, *messages):
    return "".join((PREFIX + text + "\n").format(rank=rank, file=file) for file, text in messages)


def test_log_of_a_timeout_blames_the_rank_without_a_timeout(diagnose):
    diagnosis = diagnose(*(format_log(rank, TIMEOUT, DUMP, ABORT) for rank in (0, 2, 3)))
    assert (diagnosis.cause, diagnosis.ranks) == ("collective-timeout", (1,))
    assert diagnosis.notes[0].startswith("Waiting: ranks 0, 2-3 in group 0.")


def test_live_abort_is_a_timeout_and_not_a_native_crash(catalogue):
    aborted = RankExit(0, "host", format_log(0, TIMEOUT, DUMP, ABORT).encode(), -6, 1.0)
    evidence = AttemptEvidence((aborted, RankExit(1, "host", b"")), has_trained=True)
    diagnosis = diagnose_attempt(evidence, catalogue)
    assert (diagnosis.cause, diagnosis.ranks) == ("collective-timeout", (1,))


@pytest.mark.parametrize(("message", "is_fatal"), [(TIMEOUT, False), (DUMP, True), (ABORT, True)])
def test_only_a_line_that_precedes_an_abort_ends_the_attempt(message, is_fatal):
    assert bool(find_fatal_line(format_log(0, message).encode())) == is_fatal


def test_timeout_that_the_script_caught_is_not_a_failure(diagnose):
    steps = "\n".join(f"step {step} loss 2.1" for step in range(10, 200, 10))
    assert diagnose(format_log(0, TIMEOUT), steps, "Training complete").cause is None


def test_abort_of_a_native_thread_keeps_the_python_stack(tmp_path, catalogue):
    script = tmp_path / "train.py"
    script.write_text(ABORT_FROM_NATIVE_THREAD)
    command = [sys.executable, "-X", "faulthandler", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert b"C stack trace" in result.stderr
    rank = RankExit(0, "host", result.stderr, result.returncode, 1.0)
    diagnosis = diagnose_attempt(AttemptEvidence((rank,)), catalogue)
    assert (diagnosis.cause, diagnosis.place) == ("native-crash", "train.py:5")
