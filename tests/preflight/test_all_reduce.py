"""The communication test's rank program on real gloo ranks, with injected all-reduce faults."""

import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from harness import old_python, wait_for
from preflight.machines import V100_PCIE

import launchpad
from launchpad.preflight import all_reduce_runner, communication_check
from launchpad.preflight.all_reduce_runner import AllReduceResult, run_all_reduce_test


@pytest.fixture
def gpu_pair(machine, monkeypatch):
    machine.add_gpus(2, V100_PCIE).install_torch("2.5.1", "12.4", "2.21.5", "sm_70 sm_80")
    machine.make_spec()
    monkeypatch.setattr(communication_check, "run_all_reduce_test", run_all_reduce_test)
    monkeypatch.setattr(all_reduce_runner, "get_collective_timeout_s", lambda world_size: 120)
    return machine


def read_started_ranks(machine):
    return dict(
        line.split(" ", 1) for line in (machine.site_packages / "ranks").read_text().splitlines()
    )


def list_live_ranks(machine):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, read_started_ranks(machine)) if is_alive(pid)]


def test_wrong_values_are_detected_and_worked_around_in_new_processes(gpu_pair):
    gpu_pair.env |= {"FAULT": "zeros", "WORKAROUND": "NCCL_P2P_DISABLE=1"}
    assert gpu_pair.run_preflight(gpus=2).env == {"NCCL_P2P_DISABLE": "1"}
    assert (
        "on rank 1, 262044 of 262144 values were wrong, such as 0 for 303" in gpu_pair.log_lines[1]
    )
    assert gpu_pair.run_preflight(gpus=2).env == {"NCCL_P2P_DISABLE": "1"}
    started = read_started_ranks(gpu_pair)
    assert (len(started), list_live_ranks(gpu_pair)) == (4, [])
    assert not any(str(Path(launchpad.__file__).parent) in path for path in started.values())


def test_hang_is_detected_and_workarounds_are_tried_in_order(gpu_pair, monkeypatch):
    gpu_pair.env |= {"FAULT": "hang", "WORKAROUND": "NCCL_SHM_DISABLE=1"}

    def run_test_with_short_timeout_on_hang(python, env, rank_count, extended_timeout):
        timeout_s = 120 if "NCCL_SHM_DISABLE" in env else 1
        monkeypatch.setattr(
            all_reduce_runner, "get_collective_timeout_s", lambda world_size: timeout_s
        )
        return run_all_reduce_test(python, env, rank_count, extended_timeout)

    monkeypatch.setattr(
        communication_check, "run_all_reduce_test", run_test_with_short_timeout_on_hang
    )
    assert gpu_pair.run_preflight(gpus=2).env == {"NCCL_SHM_DISABLE": "1"}
    assert "hung (no result in 1 s)" in gpu_pair.log_lines[1]
    assert "tried without success: NCCL_P2P_DISABLE=1" in gpu_pair.log_lines[1]
    assert (len(read_started_ranks(gpu_pair)), list_live_ranks(gpu_pair)) == (8, [])


def test_error_includes_nccls_warning_and_leaves_no_shm_segment(gpu_pair):
    segment = Path(f"/dev/shm/nccl-{uuid.uuid4().hex}")
    try:
        result = run_all_reduce_test(
            sys.executable, {**gpu_pair.env, "FAULT": "shm", "SEGMENT": str(segment)}, 2
        )
        assert result.outcome is AllReduceResult.FAILED
        assert f"NCCL: failed to extend {segment}" in result.detail
        assert not segment.exists()
    finally:
        segment.unlink(missing_ok=True)


def test_ranks_die_with_launchpad_even_when_stopped(gpu_pair):
    program = (
        "import os, sys; from launchpad.preflight.all_reduce_runner import run_all_reduce_test;"
        "run_all_reduce_test(sys.executable, os.environ, 2)"
    )
    parent = subprocess.Popen(
        [sys.executable, "-c", program], env={**gpu_pair.env, "FAULT": "hang"}
    )
    try:
        wait_for((gpu_pair.site_packages / "hanging").exists, "a rank to hang")
        assert len(list_live_ranks(gpu_pair)) == 2
    finally:
        parent.kill()
        parent.wait()
    wait_for(lambda: not list_live_ranks(gpu_pair), "the ranks to end", 30)


def test_broken_python_is_not_a_communication_failure(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    result = run_all_reduce_test(sys.executable, {"PYTHONPATH": str(tmp_path)}, 2)
    assert result == (AllReduceResult.NOT_RUN, "ImportError: libcudnn.so.9 is missing", 0, False)
    assert run_all_reduce_test(str(tmp_path / "absent"), {}, 2).outcome is AllReduceResult.NOT_RUN


def test_all_reduce_program_runs_in_an_old_python(gpu_pair):
    result = run_all_reduce_test(old_python(), gpu_pair.env, 2)
    assert (result.outcome, result.bytes_per_s > 0) == (AllReduceResult.PASSED, True)
