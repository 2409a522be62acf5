"""Faults on two NCCL ranks: on two GPUs where there are two, and otherwise on one."""

import json
import os
import re
from pathlib import Path

import psutil
import pynvml
import pytest
from harness import blame, plain_torchrun
from watchdog.contract import check_torch_contract

from launchpad.preflight.all_reduce_runner import AllReduceResult, run_all_reduce_test

pytestmark = pytest.mark.gpu
JOB = Path(__file__).parent / "scripts" / "job.py"
SUCCEEDED = (None, [])
# Allows a restart on suspicion, after 8 s instead of 2 minutes.
SHORT_IDLE_TIMEOUT = ("--idle-timeout=8", "--resume-with={checkpoint}")


def get_location(label):
    lines = enumerate(JOB.read_text().splitlines(), 1)
    return f"{JOB}:{next(number for number, line in lines if line.endswith(f'# line: {label}'))}"


def get_weights_digest(output):
    return re.search(r"weights (\w{64})", output)[1]


@pytest.fixture
def start_job(launch, gpu_python, gpu_count):
    """Returns once the job waits at its fault step and the standby is ready."""

    def start(fault, *options, **env):
        ranks = "--gpus=2" if gpu_count > 1 else "--nproc-per-node=2"
        run = launch(ranks, f"--python={gpu_python}", *options, JOB, fault, env=env)
        run.wait_for_event("checkpoint", step=10)
        run.wait_for_standby()
        return run

    return start


def finish_job(run):
    (run.workspace.path / "go").touch()
    return run.finish()


def test_doctor_passes_and_names_the_gpu(workspace, gpu_python):
    result = workspace.cli("doctor", "--json", f"--python={gpu_python}", check=True)
    checks = {check["id"]: check for check in json.loads(result.stdout)["checks"]}
    names = [
        pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index))
        for index in range(pynvml.nvmlDeviceGetCount())
    ]
    assert any(name in checks["gpus"]["message"] for name in names)
    assert (checks["gpus"]["status"], checks["gpu-build"]["status"]) == ("ok", "ok")


def test_communication_test_passes_on_nccl(gpu_python, gpu_count):
    trial = run_all_reduce_test(gpu_python, os.environ, min(gpu_count, 2), extended_timeout=True)
    assert trial.outcome is AllReduceResult.PASSED, trial


def test_private_torch_interfaces_work_on_nccl(tmp_path, gpu_python, gpu_count):
    check_torch_contract(gpu_python, "nccl", tmp_path, shares_gpu=gpu_count < 2)


def test_killed_rank_resumes_to_identical_weights(start_job, workspace, gpu_python):
    run = start_job("kill")
    report = finish_job(run)
    assert blame(report) == [("killed", [1]), SUCCEEDED]
    assert report["attempts"][1]["from_standby"]
    assert report["attempts"][1]["resumed_step"] == 10
    directory = workspace.write("reference/go", "").parent
    expected_output = plain_torchrun(JOB, "none", cwd=directory, python=gpu_python)
    assert get_weights_digest(run.output) == get_weights_digest(expected_output)


@pytest.mark.parametrize(
    ("fault", "expected_cause"),
    [
        ("exception", "user-error"),
        ("oom", "gpu-oom"),
        ("assert", "device-assert"),
        ("stop", "rank-stalled"),
    ],
)
def test_fault_is_diagnosed_and_recovered(start_job, fault, expected_cause):
    report = finish_job(start_job(fault))
    assert blame(report) == [(expected_cause, [1]), SUCCEEDED]
    assert report["attempts"][0]["diagnosis"]["place"] == get_location(fault)


def test_collective_mismatch_is_confirmed_with_both_call_sites(start_job):
    report = finish_job(start_job("mismatch"))
    assert blame(report) == [("collective-mismatch", [0, 1]), SUCCEEDED]
    summary = report["attempts"][0]["diagnosis"]["summary"]
    assert re.search(rf"all_reduce #\d+ at {re.escape(get_location('all_reduce'))}", summary)
    assert re.search(rf"broadcast #\d+ at {re.escape(get_location('mismatch'))}", summary)


def test_idle_rank_is_blamed_while_its_peer_spins(start_job):
    report = finish_job(start_job("sleep", *SHORT_IDLE_TIMEOUT))
    assert blame(report) == [("rank-stalled", [1]), SUCCEEDED]
    assert report["attempts"][0]["diagnosis"]["place"] == get_location("sleep")


def test_long_evaluation_is_reported_and_not_interrupted(start_job):
    run = start_job("evaluation", *SHORT_IDLE_TIMEOUT, EVALUATION_S="30")
    report = finish_job(run)
    assert blame(report) == [SUCCEEDED]
    assert "rank 1 has not entered it, and is working in inject_evaluation" in run.output
    assert report["attempts"][0]["warnings"] == []


def test_nccl_timeout_blames_the_missing_rank(start_job):
    report = finish_job(start_job("evaluation", EVALUATION_S="3600", GROUP_TIMEOUT_S="20"))
    assert blame(report) == [("collective-timeout", [1]), SUCCEEDED]


def has_initialized_cuda(process):
    """cuInit opens /dev/nvidia-uvm; NVML does not."""
    descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
    return any(os.path.realpath(descriptor) == "/dev/nvidia-uvm" for descriptor in descriptors)


def test_standby_holds_no_gpu_memory(start_job, workspace):
    run = start_job("none")
    rank_pids = {run.pid_of(0), run.pid_of(1)}
    processes = [p for p in workspace.processes() if p.status() != psutil.STATUS_ZOMBIE]
    assert {process.pid for process in processes if has_initialized_cuda(process)} == rank_pids
    gpu_pids = {
        gpu_process.pid
        for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        for gpu_process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    }
    assert gpu_pids & {process.pid for process in processes} <= rank_pids
    assert blame(finish_job(run)) == [SUCCEEDED]


def test_top_and_status_show_gpu_load(start_job, workspace):
    run = start_job("none")
    run.wait(
        lambda: all(r["gpu"] for r in run.folder.read_live_status().get("ranks") or [{"gpu": 0}]),
        "NVML",
    )
    screen = workspace.cli("top", check=True).stdout
    status = workspace.cli("status", "--json", check=True).stdout
    print(screen, workspace.cli("status", check=True).stdout)
    assert re.search(r"GPU +VRAM", screen)
    assert re.search(r"^0\S* .* \d+% +[\d.]+[MG] ", screen, re.MULTILINE)
    assert re.search(r'"used_bytes": [1-9]\d{8,}', status)
    assert blame(finish_job(run)) == [SUCCEEDED]
