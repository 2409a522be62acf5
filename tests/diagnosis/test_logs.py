"""Diagnosis of log files of any size, encoding and compression."""

import gzip
import json
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.diagnosis.catalogue import load_catalogue
from launchpad.diagnosis.formatting import format_diagnosis
from launchpad.diagnosis.log_diagnosis import diagnose_bytes, diagnose_files
from launchpad.diagnosis.log_scanner import BLOCK_BYTES
from launchpad.diagnosis.result import Diagnosis
from launchpad.errors import LaunchpadError
from launchpad.text import strip_control_codes

STEPS = b"".join(b"step %d loss 1.5\n" % n for n in range(100))
OOM = (
    b'Traceback (most recent call last):\n  File "train.py", line 8, in main\n    step()\n'
    b"RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
)
PEER = b"RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4\n"
LOG = STEPS + OOM


@pytest.fixture
def diagnose_content(tmp_path, catalogue):
    def diagnose_content(content):
        (tmp_path / "job.log").write_bytes(content)
        return diagnose_files([tmp_path / "job.log"], catalogue)

    return diagnose_content


def run_diagnose(*arguments, stdin=b""):
    argv = [sys.executable, "-m", "launchpad", "diagnose", *map(str, arguments)]
    return subprocess.run(argv, input=stdin, capture_output=True)


LOG_VARIANTS = {
    "crlf": LOG.replace(b"\n", b"\r\n"),
    "bom": b"\xef\xbb\xbf" + LOG,
    "utf-16": LOG.decode().encode("utf-16"),
    "invalid bytes": LOG.replace(b"loss", b"\xff\xc3 loss"),
    "colour inside a signature": LOG.replace(b"out of", b"\x1b[01;31m\x1b[Kout\x1b[m\x1b[K of"),
    "truncated": LOG[:-20],
    "hole": STEPS + b"\0" * (3 * BLOCK_BYTES) + OOM,
    "gzip": gzip.compress(LOG),
    "gzip in two parts": gzip.compress(STEPS) + gzip.compress(OOM),
    "unfinished gzip": gzip.compress(LOG)[:-8],
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_each_variant_is_diagnosed_like_a_plain_log(diagnose_content, variant):
    diagnosis = diagnose_content(LOG_VARIANTS[variant])
    assert (diagnosis.cause, diagnosis.place) == ("gpu-oom", "train.py:8")
    assert diagnosis.evidence[0].startswith("job.log:104: RuntimeError: CUDA out of memory.")


@pytest.mark.parametrize("filler", [b"x", b"x\n"])
def test_an_error_is_found_wherever_a_block_ends(diagnose_content, filler):
    for shift in range(0, len(OOM) + 9, 9):
        padding = filler * ((BLOCK_BYTES - shift) // len(filler))
        assert (
            diagnose_content(padding + OOM.replace(b"\n", filler) + b"y" * 500).cause == "gpu-oom"
        ), shift


def test_exit_code_is_parsed_after_a_command_of_any_length(diagnose_content):
    for length in range(1340, 1420, 3):
        line = b"['train.py', '--local_rank=1', '%s'] exits with return code = -11" % (
            b"x" * length
        )
        assert diagnose_content(line).cause == "native-crash", length


def test_error_after_a_flood_of_warnings_is_found_in_bounded_memory(diagnose_content):
    handled_error = b"step %d loss: nan\nTraceback (most recent call last):\nOSError: bad image\n"
    flood = b"".join(handled_error % n for n in range(100_000))
    tracemalloc.start()
    try:
        diagnosis = diagnose_content(flood + OOM)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert diagnosis.evidence[0].startswith("job.log:300004:")
    assert peak < 30 << 20


def test_rank_without_a_timeout_is_found_among_a_thousand(diagnose_content):
    line = b"[Rank %d] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=X)\n"
    assert diagnose_content(b"".join(line % rank for rank in range(1024) if rank != 700)).ranks == (
        700,
    )


def test_directory_is_diagnosed_as_one_job_from_its_last_attempt(tmp_path, catalogue):
    logs = {
        "attempt_9/0/stderr.log": OOM,
        "attempt_10/0/stderr.log": PEER,
        "attempt_10/1/stderr.log": OOM.replace(b"RuntimeError: CUDA out", b"KeyError: out")[:-31],
        "attempt_10/1/weights.pt": OOM,
    }
    for name, content in logs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    diagnosis = diagnose_files([tmp_path], catalogue)
    assert (diagnosis.cause, diagnosis.ranks, diagnosis.followers) == ("user-error", (1,), (0,))


def test_the_command_reads_stdin_and_prints_json():
    result = run_diagnose("--json", stdin=gzip.compress(LOG))
    diagnosis = json.loads(result.stdout)
    assert (result.returncode, diagnosis["cause"], diagnosis["confidence"]) == (
        0,
        "gpu-oom",
        "high",
    )
    assert {"ranks", "evidence", "fix"} < set(diagnosis)


def test_command_reports_that_nothing_failed():
    assert run_diagnose("-", stdin=STEPS).stdout == b"No failure found.\n"


def test_the_command_explains_a_missing_file(tmp_path):
    result = run_diagnose(tmp_path / "gone.log")
    assert result.returncode == 2
    assert b"No such file" in result.stderr and b"Traceback" not in result.stderr


def test_input_that_is_not_a_log_is_rejected(diagnose_content, tmp_path, catalogue):
    with pytest.raises(LaunchpadError, match="holds no log"):
        diagnose_files([tmp_path], catalogue)
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("job.log", LOG)
    with pytest.raises(LaunchpadError, match="zip file"):
        diagnose_files([tmp_path / "logs.zip"], catalogue)
    assert "empty" in diagnose_content(b"\n").summary
    with pytest.raises(LaunchpadError, match="cannot read"):
        diagnose_content(b"\x1f\x8b" + LOG)


PIECES = [
    *(text.encode() for text in load_catalogue().matcher.texts),
    *(
        b"\n",
        b"\n",
        b"\r",
        b"\x1b[",
        b"\x1b]0;",
        b": ",
        b"[rank1]: ",
        b"9" * 5000,
        b"-9",
        b"0",
        OOM,
    ),
    *(b"[Rank 2] ", b"WorkNCCL(SeqNum=1, OpType=A", b"rank : 1 (local_rank: 1)\n", STEPS[:64]),
]
LOGS = st.lists(st.one_of(st.sampled_from(PIECES), st.binary(max_size=20)), max_size=30)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(LOGS.map(b"".join))
def test_any_bytes_give_a_safe_diagnosis(catalogue, log):
    diagnosis = diagnose_bytes(b"start\n" + log, catalogue)
    assert diagnosis.cause is None or diagnosis.cause in catalogue.causes
    assert strip_control_codes(format_diagnosis(diagnosis)) == format_diagnosis(diagnosis)
    assert Diagnosis.from_json(json.loads(json.dumps(diagnosis.to_json()))) == diagnosis


def test_a_record_from_another_version_is_read():
    diagnosis = Diagnosis.from_json({"cause": "killed", "ranks": [1], "new": 1, "fix": None})
    assert (diagnosis.cause, diagnosis.ranks, diagnosis.fix) == ("killed", (1,), "")


def test_a_deep_traceback_keeps_the_users_frames_on_one_screen():
    library = '  File "/env/site-packages/lib.py", line 1, in call\n    call()\n' * 40
    user = '  File "model.py", line 7, in forward\n    return self.head(x)\n'
    traceback = f"Traceback (most recent call last):\n{library}{user}{library}KeyError: 'x'"
    output = format_diagnosis(Diagnosis("user-error", traceback=traceback))
    assert "return self.head(x)" in output and "KeyError: 'x'" in output
    assert len(output.splitlines()) < 15
