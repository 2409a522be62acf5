"""A load error blames the file that was being read."""

import pytest

from launchpad.diagnosis.attempt_diagnosis import diagnose_attempt
from launchpad.diagnosis.evidence import AttemptEvidence, ExceptionInfo, RankExit

MESSAGE = "PytorchStreamReader failed reading zip archive: failed finding central directory"


def diagnose_load_error(catalogue, path, message=MESSAGE, **evidence):
    details = {"failed_path": path} if path else {}
    exception = ExceptionInfo(
        "RuntimeError", message, f"RuntimeError: {message}\n", "train.py:9", details
    )
    ranks = (RankExit(0, "host", b"", 1, 0.0, exception),)
    return diagnose_attempt(AttemptEvidence(ranks, **evidence), catalogue)


@pytest.mark.parametrize(
    ("path", "resumed_from", "has_trained", "expected_cause"),
    [
        ("/out/data/shard_3.pt", "/out/checkpoint_040.pt", True, "corrupt-file"),
        ("/out/data/shard_0.pt", "/out/checkpoint_040.pt", False, "corrupt-file"),
        ("/out/data/shard_0.pt", None, False, "corrupt-file"),
        ("/checkpoints/token_cache.pt", None, False, "corrupt-file"),
        ("/data/episode_step_7.pt", None, True, "corrupt-file"),
        (None, "/out/checkpoint_040.pt", True, "corrupt-file"),
        ("/out/net.pt", "/out/net.pt", False, "corrupt-checkpoint"),
        ("/out/net_30.pt", "/out/net_40.pt", False, "corrupt-checkpoint"),
        ("/out/40/shard_3.pt", "/out/40", False, "corrupt-checkpoint"),
        ("/out/checkpoint-40/shard_3.pt", None, False, "corrupt-checkpoint"),
        ("/out/epoch_3.pt", None, False, "corrupt-checkpoint"),
        (None, None, False, "corrupt-checkpoint"),
    ],
)
def test_cause_depends_on_the_file(catalogue, path, resumed_from, has_trained, expected_cause):
    diagnosis = diagnose_load_error(
        catalogue, path, resumed_from=resumed_from, has_trained=has_trained
    )
    assert (diagnosis.cause, diagnosis.failed_path) == (expected_cause, path)
    assert path is None or path in diagnosis.summary
    assert catalogue["corrupt-file"].restart != "older-checkpoint"


def test_load_error_in_a_dataloader_worker_is_not_a_corrupt_checkpoint(catalogue):
    message = f"Caught RuntimeError in DataLoader worker process 0.\nRuntimeError: {MESSAGE}"
    assert diagnose_load_error(catalogue, None, message).cause == "corrupt-file"


def test_log_of_a_dataloader_worker_is_diagnosed_as_corrupt_file(diagnose):
    frame = '  File "/env/torch/utils/data/_utils/worker.py", line 349, in _worker_loop'
    log = f"Original Traceback (most recent call last):\n{frame}\nRuntimeError: {MESSAGE}\n"
    assert diagnose(log).cause == "corrupt-file"


def test_other_errors_keep_their_cause_and_name_the_file(catalogue):
    diagnosis = diagnose_load_error(catalogue, "/out/last.pt", "CUDA out of memory.")
    assert diagnosis.cause == "gpu-oom"
    assert "raised while loading /out/last.pt" in diagnosis.evidence
