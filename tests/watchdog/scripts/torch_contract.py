"""Calls every function of probe/torch_internals.py on real torch, and asserts on its result.

Usage: torch_contract.py BACKEND RANK STORE_FILE, as two ranks.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from launchpad.probe import torch_internals as internals

BACKEND, RANK, STORE_FILE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
HAS_RECORDER = VERSION >= (2, 8)
IS_LEGACY_NCCL = BACKEND == "nccl" and VERSION < (2, 15)
BUFFER_NAME = "gloo" if BACKEND == "gloo" else "nccl" if IS_LEGACY_NCCL else "nccl2"
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"


class ForbiddenCudaError(Exception):
    pass


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, internals.get_collective_counters()
        time.sleep(0.01)


def check_process_state():
    state = internals.get_random_state()
    assert state == internals.get_random_state()
    torch.rand(1)
    assert state != internals.get_random_state()
    defaults = internals.get_tensor_defaults()
    torch.set_default_dtype(torch.float64)
    assert defaults != internals.get_tensor_defaults()
    torch.set_default_dtype(torch.float32)
    if VERSION >= (2, 0):
        with torch.device("meta"):
            assert defaults != internals.get_tensor_defaults()


def check_step_counting():
    steps = []
    internals.count_optimizer_steps(sys.modules["torch.optim.optimizer"], lambda: steps.append(1))
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    optimizer.step()
    optimizer.step()
    assert len(steps) == 2


def check_cuda_detection():
    def forbid():
        raise ForbiddenCudaError

    assert "_initialized" in vars(torch.cuda)
    assert not internals.has_cuda_context() and not internals.is_cuda_driver_initialized()
    if torch.version.cuda is None:
        return
    allow_cuda = internals.forbid_cuda(forbid)
    try:
        torch.cuda.init()
    except ForbiddenCudaError:
        allow_cuda()
    else:
        raise AssertionError("torch initialized CUDA without calling torch._C._cuda_init")
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
        torch.ones(1, device=DEVICE)
        assert internals.has_cuda_context() and internals.is_cuda_driver_initialized()


def check_unfinished_operation(store, sequence_number):
    """Rank 1 enters the all_reduce only after rank 0 has inspected it."""
    tensor = torch.ones(3, device=DEVICE)
    if RANK == 1:
        store.wait([f"inspected {sequence_number}"])
    work = dist.all_reduce(tensor, async_op=True)
    if RANK == 0 and HAS_RECORDER:
        assert internals.get_collective_counters()["waiting"]
        assert internals.can_dump_block() == IS_LEGACY_NCCL
        entry = internals.read_recorder_entries()[-1]
        assert entry["profiling_name"] == f"{BUFFER_NAME}:all_reduce"
        assert (entry["collective_seq_id"], entry["process_group"][0]) == (sequence_number, "0")
        assert (entry["input_sizes"], entry["input_dtypes"]) == ([[3]], ["Float"])
        assert not entry["retired"] and not entry["is_p2p"] and entry["state"] != "completed"
        assert {"record_id", "op_id", "pg_id", "time_created_ns"} <= entry.keys()
        if BACKEND != "gloo":
            assert "check_unfinished_operation" in [frame["name"] for frame in entry["frames"]]
    store.set(f"inspected {sequence_number}", "")
    work.wait()
    assert tensor.tolist() == [2, 2, 2]


def check_recorder(store):
    if BACKEND == "nccl":  # the first collective blocks the CPU while the ranks connect
        dist.all_reduce(torch.ones(1, device=DEVICE))
    for sequence_number in range(2 if BACKEND == "nccl" else 1, 5):
        launched_count = internals.get_collective_counters()["launched"]
        completed_count = internals.get_collective_counters().get("completed", 0)
        check_unfinished_operation(store, sequence_number)
        assert internals.get_collective_counters()["launched"] > launched_count
        if HAS_RECORDER:
            wait_until(lambda: not internals.get_collective_counters()["waiting"])
            assert internals.get_collective_counters()["completed"] > completed_count
    assert internals.find_unrecorded_backends() == ([] if HAS_RECORDER else [BUFFER_NAME])
    assert internals.is_recorder_readable("nccl" if BACKEND == "nccl" else "gloo") == HAS_RECORDER


def check_groups():
    (group,) = internals.list_process_groups()
    assert internals.has_process_group() and (group["name"], group["ranks"]) == ("0", [0, 1])
    if BACKEND != "standin":  # which has no sequence number and no options
        assert group["launched"] >= 4
        assert internals.get_shortest_timeout_s() == 100
        if hasattr(dist, "set_timeout"):
            dist.set_timeout(timedelta(seconds=200))
            assert internals.get_shortest_timeout_s() == 200


internals.enable_flight_recorder(torch)
check_cuda_detection()
check_process_state()
if BACKEND == "standin":
    import nccl2_standin  # noqa: F401
else:
    check_step_counting()
assert not internals.has_process_group() and internals.get_collective_counters() == {}
file_store = dist.FileStore(STORE_FILE, 2)
dist.init_process_group(
    BACKEND, store=file_store, rank=RANK, world_size=2, timeout=timedelta(seconds=100)
)
check_recorder(file_store)
check_groups()
dist.destroy_process_group()
assert len(internals.read_recorder_entries()) == (4 if HAS_RECORDER else 0)  # for the audit at exit
os._exit(0)  # gloo's worker threads can abort a normal interpreter shutdown
