"""Diagnosis of synthetic attempt evidence. test_end_to_end.py covers the same with real ranks."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.diagnosis.attempt_diagnosis import (
    aborts_on_timeout,
    diagnose_attempt,
    find_fatal_line,
    is_lost_peer,
)
from launchpad.diagnosis.evidence import (
    AttemptEvidence,
    ExceptionInfo,
    MemoryUse,
    RankExit,
    TerminationReason,
)
from launchpad.diagnosis.formatting import format_diagnosis

PEER = "[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:41000"
REFUSED = "[gloo/transport/tcp/pair.cc:152] SO_ERROR: Connection refused, remote=[127.0.0.1]:1834"
TIMED_OUT = "[gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation"
WORKER = "DataLoader worker (pid 7) is killed by signal: Killed."
WATCHDOG = (
    b"[rank0]:[E102 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation "
    b"timeout: WorkNCCL(SeqNum=%d, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000)\n"
)
SEGFAULT = b"""Fatal Python error: Segmentation fault

Thread 0x7f01 (most recent call first):
  File "/work/logger.py", line 3 in flush

Current thread 0x7f00 (most recent call first):
  File "/env/site-packages/launchpad/probe/saves.py", line 9 in save
  File "/env/site-packages/torch/_ops.py", line 5 in __call__
  File "/work/train.py", line 21 in main
"""
STALL = TerminationReason(
    "rank-stalled", (1,), "rank 1 stands still", "train.py:5", ("its stack",), True
)


def make_exception_exit(rank, message, failed_at=1.0, log=b"", kind="RuntimeError", **details):
    text = f'Traceback (most recent call last):\n  File "t.py", line 1\n{kind}: {message}\n'
    error = ExceptionInfo(kind, message, text, f"train.py:{rank}", details)
    return RankExit(rank, f"n{rank}", log + text.encode(errors="replace"), 1, failed_at, error)


def make_exit(rank, code=None, failed_at=2.0, log=b""):
    return RankExit(rank, f"n{rank}", log, code, None if code is None else failed_at)


def make_memory_use(oom_kills):
    return MemoryUse(oom_kills, 32 << 30, "cgroup", {0: 20 << 30, 1: 11 << 30})


@pytest.fixture(scope="session")
def diagnose_ranks(catalogue):
    return lambda *ranks, **evidence_fields: diagnose_attempt(
        AttemptEvidence(ranks, **evidence_fields), catalogue
    )


@pytest.mark.parametrize(
    ("ranks", "evidence_fields", "cause", "expected_ranks"),
    [
        (
            [make_exception_exit(0, PEER), make_exit(1, -9)],
            {"memory": make_memory_use(0)},
            "killed",
            (1,),
        ),
        (
            [make_exception_exit(0, PEER), make_exit(1, -9)],
            {"memory": make_memory_use(1)},
            "host-oom",
            (1,),
        ),
        ([make_exception_exit(0, PEER), make_exit(1, -15)], {}, "killed", (1,)),
        (
            [make_exception_exit(0, PEER), make_exception_exit(1, "bad", failed_at=2)],
            {},
            "user-error",
            (1,),
        ),
        (
            [make_exception_exit(0, "later", failed_at=2), make_exception_exit(1, "first")],
            {},
            "user-error",
            (1,),
        ),
        ([make_exception_exit(0, PEER), make_exit(1, 3)], {}, "user-error", (1,)),
        ([make_exception_exit(0, PEER), make_exit(1, 0)], {}, "collective-mismatch", (1,)),
        ([make_exception_exit(0, PEER), make_exit(1)], {}, "unknown", ()),
        ([make_exception_exit(0, REFUSED), make_exit(1)], {}, "network-interface", (0,)),
        ([make_exception_exit(0, REFUSED), replace(make_exit(1), host="n0")], {}, "unknown", ()),
        (
            [make_exception_exit(0, REFUSED), replace(make_exit(1, -11), host="n0")],
            {},
            "native-crash",
            (1,),
        ),
        ([make_exception_exit(0, TIMED_OUT), make_exit(1)], {}, "collective-timeout", (1,)),
        (
            [make_exception_exit(0, WORKER)],
            {"memory": make_memory_use(0)},
            "dataloader-worker-died",
            (0,),
        ),
        ([make_exception_exit(0, WORKER)], {"memory": make_memory_use(1)}, "host-oom", (0,)),
        ([make_exit(0), make_exit(1)], {"termination_reason": STALL}, "rank-stalled", (1,)),
        (
            [make_exception_exit(0, TIMED_OUT), make_exit(1)],
            {"termination_reason": STALL},
            "rank-stalled",
            (1,),
        ),
        (
            [make_exception_exit(0, "bad"), make_exit(1)],
            {"termination_reason": STALL},
            "user-error",
            (0,),
        ),
        ([make_exit(0, log=WATCHDOG % 1), make_exit(1)], {}, "comms-init-hang", ()),
        (
            [make_exit(0, -6, log=WATCHDOG % 90), make_exit(1)],
            {"has_trained": True},
            "collective-timeout",
            (1,),
        ),
        (
            [make_exit(0, -9)],
            {"torchrun_exit_code": -9, "memory": make_memory_use(0)},
            "killed",
            (),
        ),
        (
            [make_exit(0)],
            {"torchrun_exit_code": 1, "torchrun_log": b"RuntimeError: Address already in use\n"},
            "port-in-use",
            (),
        ),
        ([make_exit(0, -1)], {"received_sighup": True}, "hangup", ()),
        ([make_exit(0, 1, log=b"Loss is nan, stopping training\n")], {}, "non-finite-loss", (0,)),
        ([make_exception_exit(0, "bad", log=b"CUDA out of memory\n")], {}, "user-error", (0,)),
        ([make_exception_exit(0, "the job hit DUE TO TIME LIMIT")], {}, "user-error", (0,)),
        (
            [make_exception_exit(0, "[Errno 104] Connection reset by peer", kind="OSError")],
            {},
            "user-error",
            (0,),
        ),
        (
            [make_exception_exit(0, "NCCL error", log=b"NCCL WARN Call to ibv_reg_mr failed\n")],
            {},
            "infiniband",
            (0,),
        ),
    ],
)
def test_cause_and_ranks(diagnose_ranks, ranks, evidence_fields, cause, expected_ranks):
    diagnosis = diagnose_ranks(*ranks, **evidence_fields)
    assert (diagnosis.cause, diagnosis.ranks) == (cause, expected_ranks)


def test_output_has_the_root_cause_traceback_and_summarizes_secondary_ranks(diagnose_ranks):
    output = format_diagnosis(
        diagnose_ranks(
            make_exception_exit(0, PEER),
            make_exception_exit(1, "bad shape", failed_at=2),
            make_exit(2),
        )
    )
    assert "rank 1 on n1 at train.py:1" in output
    assert "Traceback (most recent call last):" in output and "RuntimeError: bad shape" in output
    assert "ranks 0, 2 ended because of this" in output and "closed by peer" not in output


def test_host_oom_reports_usage_and_has_low_confidence_without_counters(diagnose_ranks):
    output = format_diagnosis(diagnose_ranks(make_exit(0, -9), memory=make_memory_use(1)))
    assert all(text in output for text in ("not GPU memory", "32 GB", "20 GB in rank 0", "31 GB"))
    assert diagnose_ranks(make_exit(0, -9), memory=make_memory_use(None)).is_low_confidence


def test_gpu_oom_reports_memory_usage(diagnose_ranks):
    gpu_memory = {"device": 0, "allocated": 70 << 30, "reserved": 78 << 30, "total": 80 << 30}
    diagnosis = diagnose_ranks(make_exception_exit(0, "CUDA out of memory.", gpu_memory=gpu_memory))
    assert "GPU 0 has 80 GB: 70 GB in tensors, 78 GB held by torch" in diagnosis.evidence


def test_a_segfault_shows_the_stack_of_its_thread(diagnose_ranks):
    diagnosis = diagnose_ranks(make_exit(0, -11, log=SEGFAULT))
    assert (diagnosis.cause, diagnosis.place) == ("native-crash", "train.py:21")
    assert "_ops.py" in diagnosis.traceback
    assert "logger.py" not in diagnosis.traceback and "probe" not in diagnosis.traceback


def test_only_the_watchdog_reports_a_low_confidence_hang(diagnose_ranks):
    assert diagnose_ranks(make_exit(0), make_exit(1), termination_reason=STALL).is_low_confidence
    message = "DDP expects same model across all ranks, but Rank 0 has inconsistent 0 params"
    assert not diagnose_ranks(make_exception_exit(0, message), make_exit(1)).is_low_confidence


@pytest.mark.parametrize("cause", ["preempted", "time-limit", "node-lost", "host-oom"])
def test_scheduler_reason_overrides_rank_failures(diagnose_ranks, cause):
    termination_reason = TerminationReason(cause, (), "the scheduler says so", host="n7")
    diagnosis = diagnose_ranks(
        make_exit(0, -15),
        make_exception_exit(1, "bad"),
        termination_reason=termination_reason,
        torchrun_exit_code=-15,
    )
    assert (diagnosis.cause, diagnosis.ranks, diagnosis.host) == (cause, (), "n7")


def test_waiting_rank_location_is_not_attributed_to_the_faulty_rank(diagnose_ranks):
    output = format_diagnosis(diagnose_ranks(make_exception_exit(0, TIMED_OUT), make_exit(1)))
    assert "rank 1 on n1; rank 0 waited at train.py:0" in output


def test_a_lost_peer_is_recognisable(diagnose_ranks):
    assert is_lost_peer(diagnose_ranks(make_exception_exit(0, PEER), make_exit(1)))
    assert not is_lost_peer(diagnose_ranks(make_exception_exit(0, PEER), make_exit(1, 3)))


def test_only_a_watchdog_abort_line_is_fatal():
    assert (
        find_fatal_line(b"step 1\n" + WATCHDOG % 9 + b"more\n") == (WATCHDOG % 9).decode().strip()
    )
    assert (
        find_fatal_line(b"[W ProcessGroupNCCL.cpp:4115] using GPU 0 to perform barrier\n") is None
    )
    assert (
        find_fatal_line(b"sample: [Rank 0] Watchdog caught collective operation timeout: Work")
        is None
    )
    assert aborts_on_timeout({})
    assert not aborts_on_timeout({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    assert not aborts_on_timeout({"NCCL_BLOCKING_WAIT": "1"})


MESSAGES = st.one_of(st.text(max_size=30), st.sampled_from([PEER, TIMED_OUT, WORKER, "\udc80"]))
TAILS = st.one_of(st.binary(max_size=60), st.sampled_from([SEGFAULT, WATCHDOG % 1]))
EXITS = st.tuples(st.none() | MESSAGES, st.none() | st.integers(-64, 255), TAILS)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(EXITS, max_size=4), st.sampled_from([None, 0, 1, -9]), st.sampled_from([None, STALL])
)
def test_any_attempt_gets_a_cause_that_is_counted(
    diagnose_ranks, catalogue, exits, torchrun_code, termination_reason
):
    ranks = [
        make_exit(rank, code, log=log)
        if message is None
        else make_exception_exit(rank, message, log=log)
        for rank, (message, code, log) in enumerate(exits)
    ]
    diagnosis = diagnose_ranks(
        *ranks, torchrun_exit_code=torchrun_code, termination_reason=termination_reason
    )
    assert catalogue.causes[diagnosis.cause].restart != "free"
    assert format_diagnosis(diagnosis).encode()


def test_killed_supervisor_is_not_diagnosed_as_host_oom(catalogue):
    """The next supervisor reports the kill, and no longer has the attempt's memory counters."""
    termination_reason = TerminationReason(
        "killed", (1,), "something in pod 1 killed launchpad with SIGKILL"
    )
    evidence = AttemptEvidence(
        (RankExit(0, "pod-0", b"", -9, 1.0),), termination_reason=termination_reason
    )
    diagnosis = diagnose_attempt(evidence, catalogue)
    assert (diagnosis.cause, diagnosis.ranks) == ("killed", (1,))


def test_exit_without_exception_has_a_code_and_no_location(diagnose_ranks):
    diagnosis = diagnose_ranks(make_exit(0, 3))
    assert (diagnosis.place, diagnosis.exit_code) == (None, 3)


def test_host_is_unset_for_ranks_on_several_hosts(diagnose_ranks):
    assert diagnose_ranks(make_exception_exit(0, PEER), make_exit(1, 0)).host == "n1"
    assert (
        diagnose_ranks(make_exception_exit(0, PEER), make_exit(1, 0), make_exit(2, 0)).host is None
    )
