"""Root cause selection in complete logs: event order, missing ranks and recovered errors."""

import textwrap

import pytest

from launchpad.diagnosis.formatting import format_diagnosis
from launchpad.diagnosis.result import Diagnosis

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:41000"
REFUSED = (
    "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:152] timed out "
    "connecting: SO_ERROR: Connection refused, remote=[127.0.0.1]:18345$1"
)
NCCL_REFUSED = (
    "n0:7:9 [0] misc/socket.cc:467 NCCL WARN socketStartConnect: Connect to 172.17.0.2<40117> "
    "failed : Software caused connection abort"
)
UNUSED = """
    RuntimeError: Expected to have finished reduction in the prior iteration before starting anew.
    Parameter indices which did not receive grad for rank 2: 4 5
"""
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n"


def format_steps(first=0, count=5):
    return "\n".join(f"step {n} loss {1 / (n + 2):.3f}" for n in range(first, first + count))


def format_traceback(error, rank=None, library_frame="", path="/work/train.py"):
    text = f'Traceback (most recent call last):\n  File "{path}", line 40, in main\n    run()\n'
    if library_frame:
        file, function = library_frame.split(":")
        text += f'  File "/env/site-packages/{file}", line 7, in {function}\n    call()\n'
    return textwrap.indent(text + error, "" if rank is None else f"[rank{rank}]: ")


def format_exit(code, rank=0):
    return f"E0102 10:00:00 api.py:8] failed (exitcode: {code}) local_rank: {rank} (pid: 9)"


def format_timeout(rank, sequence_number=900, operation="ALLREDUCE", size=64):
    return (
        f"[rank{rank}]:[E ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum={sequence_number}, OpType={operation}, "
        f"NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        "ran for 600010 milliseconds before timing out."
    )


def format_summary(code, rank, local_rank, host):
    return f"""
        Root Cause (first observed failure):
        [0]:
          host      : {host}
          rank      : {rank} (local_rank: {local_rank})
          exitcode  : {code} (pid: 9)
    """


def get_cause_and_ranks(diagnosis):
    return diagnosis.cause, diagnosis.ranks


@pytest.mark.parametrize(
    ("log", "cause", "ranks"),
    [
        ([format_timeout(0), format_timeout(1), format_timeout(3)], "collective-timeout", (2,)),
        (["world_size=2", format_timeout(0)], "collective-timeout", (1,)),
        ([format_timeout(7)], "collective-timeout", ()),
        ([format_timeout(0), format_timeout(1)], "collective-timeout", ()),
        ([format_timeout(0, 1), format_timeout(1, 1), format_exit(-6)], "comms-init-hang", ()),
        ([format_steps(), format_timeout(0, 1), format_timeout(1, 1)], "collective-timeout", ()),
        (
            ["Map: 9/90 [09:59<90:00, 2 examples/s]", format_timeout(1, 1)],
            "collective-timeout",
            (0,),
        ),
        (
            [format_timeout(0, 900, "BROADCAST"), format_timeout(1), format_timeout(2)],
            "collective-mismatch",
            (0,),
        ),
        ([format_timeout(0, 901), format_timeout(1)], "collective-mismatch", ()),
        ([format_timeout(0, size=8), format_timeout(1)], "collective-mismatch", ()),
        (
            [format_timeout(0, 9, "ALLTOALL", 8), format_timeout(1, 9, "ALLTOALL")],
            "collective-timeout",
            (),
        ),
        ([format_timeout(0, 9, "SEND"), format_timeout(1, 9, "RECV")], "collective-timeout", ()),
        ([format_timeout(0, 50), format_timeout(1, 90_000, "BROADCAST")], "collective-timeout", ()),
        ([format_timeout(0), format_timeout(0, 901), format_timeout(1)], "collective-timeout", ()),
        (
            [
                format_timeout(5),
                "[rank2]: Received a dump signal due to a collective timeout from rank 5",
            ],
            "collective-timeout",
            (2,),
        ),
    ],
)
def test_timeouts_are_classified(diagnose, log, cause, ranks):
    assert get_cause_and_ranks(diagnose(*log)) == (cause, ranks)


def test_a_size_error_follows_from_a_timeout_in_ddps_constructor(diagnose):
    sizes = "RuntimeError: params[0] appears not to match sizes of the same param in process 0."
    for log in (
        [format_timeout(1, 3), format_traceback(sizes)],
        [format_traceback(sizes), format_timeout(1, 3)],
    ):
        diagnosis = diagnose(*log)
        assert diagnosis.cause == "comms-init-hang"
        assert "follows from the timeout" in " ".join(diagnosis.notes)
        assert "NCCL_P2P_DISABLE=1" in diagnosis.fix


@pytest.mark.parametrize(
    ("log", "cause", "ranks"),
    [
        (
            [format_traceback(PEER, 0), format_traceback("KeyError: 'x'", 1), format_exit(1, 0)],
            "user-error",
            (1,),
        ),
        ([format_traceback(PEER, 0), format_exit(-9, 1)], "host-oom", (1,)),
        ([format_traceback(REFUSED), format_exit(1)], "network-interface", ()),
        ([NCCL_REFUSED, format_exit(1)], "network-interface", ()),
        (
            [format_traceback("KeyError: 'x'", 1), format_exit(1, 1), format_traceback(REFUSED)],
            "user-error",
            (1,),
        ),
        (
            [format_traceback("KeyError: 'x'", 1), format_exit(1, 1), NCCL_REFUSED],
            "user-error",
            (1,),
        ),
        ([format_exit(-11, 1), format_traceback(REFUSED), format_exit(1)], "native-crash", (1,)),
        ([format_traceback(OOM, 1), format_timeout(0), format_exit(-6, 0)], "gpu-oom", (1,)),
        ([format_traceback("KeyError: 'x'", 1), format_timeout(0)], "user-error", (1,)),
        (
            [format_timeout(1), format_traceback("EOFError: Ran out of input", 1)],
            "collective-timeout",
            (0,),
        ),
        (
            [
                format_timeout(1),
                "node n2 has failed to send a keep-alive heartbeat to the rendezvous",
            ],
            "collective-timeout",
            (0,),
        ),
        ([format_traceback("KeyError: 'x'", 0), "Segmentation fault"], "user-error", (0,)),
        ([format_traceback("ImportError: optional"), format_exit(-9, 1)], "host-oom", (1,)),
        ([format_traceback("KeyError: 'x'"), CHAINED, format_traceback(OOM)], "gpu-oom", ()),
        ([format_traceback(OOM), CHAINED, format_traceback("KeyError: 'x'")], "gpu-oom", ()),
        ([format_traceback("KeyError: 'x'"), CHAINED, format_traceback(PEER)], "user-error", ()),
        ([format_traceback(PEER), CHAINED, format_traceback("ValueError: gave up")], "unknown", ()),
        ([f"terminate called after throwing\n  what():  {PEER}", format_exit(-6)], "unknown", ()),
        (
            [
                format_traceback(
                    "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."
                ),
                "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=12.batch.",
            ],
            "host-oom",
            (),
        ),
        (
            [
                "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old",
                format_traceback("RuntimeError: No CUDA GPUs are available"),
            ],
            "driver-mismatch",
            (),
        ),
        (["step 5 loss nan", format_traceback("AssertionError")], "non-finite-loss", ()),
        (["step 5 loss nan", format_traceback("KeyError: 'x'")], "user-error", ()),
        (
            [format_traceback("KeyError: 'x'"), format_traceback(PEER), format_exit(1, 0)],
            "user-error",
            (),
        ),
        (
            [
                "Exception:",
                "-- Process 1 terminated with the following error:",
                format_traceback(PEER),
            ],
            "unknown",
            (),
        ),
        ([format_traceback(PEER), format_exit(3, 1)], "unknown", (1,)),
        (
            [format_traceback("torch._dynamo.exc.Unsupported: call_method"), format_exit(1)],
            "user-error",
            (0,),
        ),
    ],
)
def test_root_cause_is_distinguished_from_secondary_errors(diagnose, log, cause, ranks):
    assert get_cause_and_ranks(diagnose(format_steps(), *log)) == (cause, ranks)


@pytest.mark.parametrize(
    ("error", "library_frame", "cause"),
    [
        ("EOFError", "torch/serialization.py:_legacy_load", "corrupt-checkpoint"),
        (
            "OSError: [Errno 22] Invalid argument",
            "torch/serialization.py:load",
            "corrupt-checkpoint",
        ),
        ("OSError: [Errno 22] Invalid argument", "PIL/Image.py:load", "user-error"),
        ("RuntimeError: Connection timed out", "r.py:_env_rendezvous_handler", "rendezvous-failed"),
        ("RuntimeError: Connection reset by peer", "r.py:num_nodes_waiting", "node-lost"),
        ("TimeoutError: Connection timed out", "urllib3/connection.py:connect", "user-error"),
    ],
)
def test_generic_error_is_classified_by_its_traceback(diagnose, error, library_frame, cause):
    assert diagnose(format_traceback(error, library_frame=library_frame)).cause == cause


@pytest.mark.parametrize(
    "nonfatal_error",
    [
        f"WARNING: {OOM}; skipping this batch",
        format_traceback(OOM),
        format_traceback("OSError: image file is truncated"),
        "[W socket.cpp:426] The server socket failed to bind (errno: 98 - Address already in use)",
        "step 5 loss nan",
        "n1:7:9 [0] NCCL WARN NET/IB : Got async event : port error",
    ],
)
def test_recovered_error_is_not_the_cause(diagnose, nonfatal_error):
    assert diagnose(format_steps(), nonfatal_error, format_steps(6)).cause is None
    assert diagnose(nonfatal_error, "Training complete").cause is None
    assert (
        diagnose(
            format_steps(), nonfatal_error, format_steps(6), format_traceback("KeyError: 'x'")
        ).cause
        == "user-error"
    )
    assert (
        diagnose(format_steps(), nonfatal_error, format_steps(6), format_exit(-9)).cause
        == "host-oom"
    )


def test_an_exception_that_python_ignores_is_no_failure(diagnose):
    ignored = "Exception ignored in: <function Writer.__del__ at 0x7f00>"
    assert diagnose(format_steps(), ignored, format_traceback("AttributeError: gone")).cause is None


def test_other_ranks_bars_do_not_hide_an_error(diagnose):
    bars = [f"Loading checkpoint shards: {n}/4 [00:0{n}<00:01,  1.00s/it]" for n in range(5)]
    assert diagnose(format_traceback(OOM), *bars).cause == "gpu-oom"
    assert diagnose(format_traceback(OOM), format_steps(), format_exit(1)).cause == "gpu-oom"


def test_source_code_is_not_progress(diagnose):
    frames = "".join(f'  File "a.py", line 1, in f\n    x = batch[{n}]\n' for n in range(4))
    assert diagnose(OOM, f"Traceback (most recent call last):\n{frames}").cause == "gpu-oom"


def test_a_run_that_ends_in_nan_is_not_healthy(diagnose):
    diverged = [f"step {n} loss: nan" for n in range(5, 9)]
    assert diagnose(format_steps(), *diverged, "Training complete").cause == "non-finite-loss"


def test_only_the_last_attempt_is_diagnosed(diagnose):
    diagnosis = diagnose(
        format_steps(), format_exit(-9), format_steps(9), format_traceback(OOM), format_exit(1)
    )
    assert diagnosis.cause == "gpu-oom"
    assert "An earlier attempt failed too (host-oom, at line 6)." in diagnosis.notes


def test_steps_in_the_grace_period_do_not_hide_the_time_limit(diagnose):
    limit = "slurmstepd: error: *** STEP 1.0 ON n1 CANCELLED AT 10:00:00 DUE TO TIME LIMIT ***"
    assert diagnose(limit, format_steps(), format_exit(-9)).cause == "time-limit"


def test_fatal_exit_is_diagnosed_even_if_the_log_continues(diagnose):
    diagnosis = diagnose(format_steps(), format_exit(-9), format_steps(9, 200))
    assert diagnosis.cause == "host-oom"
    assert "started again" in " ".join(diagnosis.notes)


def test_a_nan_before_unused_parameters_changes_the_advice(diagnose):
    plain = diagnose(format_steps(), UNUSED)
    after_nan = diagnose(format_steps(), "step 5 loss: nan", UNUSED)
    assert (
        get_cause_and_ranks(plain) == get_cause_and_ranks(after_nan) == ("unused-parameters", (2,))
    )
    assert "pass find_unused_parameters=True" in plain.fix
    assert "find_unused_parameters=True would only hide it" in after_nan.fix
    assert after_nan.evidence[0] == "step 5 loss: nan"


def test_unexplained_sigkill_has_low_confidence_and_the_global_rank(diagnose):
    diagnosis = diagnose(format_exit(-9, 1), format_summary(-9, 9, 1, "n2"))
    assert (*get_cause_and_ranks(diagnosis), diagnosis.host) == ("host-oom", (9,), "n2")
    assert diagnosis.confidence == "low"
    assert "(a guess)" in format_diagnosis(diagnosis)
    assert "not GPU memory" in diagnosis.explanation


def test_interleaved_tracebacks_are_separated(diagnose):
    rank_1_lines = format_traceback("KeyError: 'x'", 1, "torch/module.py:forward").splitlines()
    rank_0_lines = format_traceback(PEER, 0, "torch/c10d.py:barrier", path="other.py").splitlines()
    diagnosis = diagnose(*(f"{a}{b}" for a, b in zip(rank_0_lines, rank_1_lines, strict=True)))
    assert (*get_cause_and_ranks(diagnosis), diagnosis.place) == ("user-error", (1,), "train.py:40")
    assert diagnosis.traceback == format_traceback("KeyError: 'x'", None, "torch/module.py:forward")
    assert diagnosis.followers == (0,)


def test_unknown_cause_quotes_the_error_lines(diagnose):
    diagnosis = diagnose(format_steps(), format_traceback(PEER, 0), format_exit(1))
    assert get_cause_and_ranks(diagnosis) == ("unknown", ())
    assert diagnosis.evidence == (PEER, format_exit(1))


def test_secrets_on_a_command_line_are_redacted(diagnose):
    token = "hf_" + "a1" * 17
    diagnosis = diagnose(
        f"['python', 'train.py', '--api-key', 'swordfish', '{token}'] exits with return code = -11"
    )
    assert diagnosis.cause == "native-crash"
    assert "swordfish" not in str(diagnosis) and "a1a1" not in str(diagnosis)


def test_printed_diagnosis_round_trips_through_a_log(diagnose, catalogue):
    for cause in catalogue.causes.values():
        original = Diagnosis(
            cause=cause.id,
            ranks=(0, 1, 2, 7),
            confidence="low",
            summary=cause.title,
            evidence=("one", "two"),
            fix=cause.fix,
            host="n1",
            place="train.py:40",
            traceback=format_traceback("KeyError: 'x'"),
            explanation=cause.explanation,
        )
        assert (
            diagnose(format_steps(), format_diagnosis(original), "launchpad: restarting")
            == original
        )
