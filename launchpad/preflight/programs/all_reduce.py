"""One rank of the communication test: all-reduces known values, verifies and times them.

Usage: all_reduce.py BACKEND LOCAL_RANK RANK WORLD_SIZE (STORE_FILE | STORE_HOST STORE_PORT)
"""

from __future__ import annotations

import os
import signal
import sys
import time
from datetime import timedelta
from typing import Any

# NCCL selects its protocol by message size, and each of the three can fail independently.
ELEMENT_COUNTS = (16, 256 * 1024, 8 * 1024 * 1024)
TIMED_ROUNDS = 4


def send_report(stage: str, **details: object) -> None:
    os.write(1, f"\nlaunchpad-report {dict(details, stage=stage)!a}\n".encode())


def make_pattern(torch: Any, element_count: int) -> Any:
    """Return nonzero values that are small enough for float32 to sum their multiples exactly."""
    return (torch.arange(element_count, dtype=torch.int32) % 251 + 1).float()


def get_weight(rank: int) -> int:
    """Adjacent ranks differ, and the weights keep the sum exact for up to 33,000 ranks."""
    return rank % 3 + 1


def verify_all_reduce(torch: Any, rank: int, world_size: int, on_gpu: bool) -> Any:
    """Return the last and largest tensor, or None if a value was wrong."""
    for element_count in ELEMENT_COUNTS:
        values = make_pattern(torch, element_count)
        tensor = values * get_weight(rank)
        tensor = tensor.cuda() if on_gpu else tensor
        torch.distributed.all_reduce(tensor)
        received, expected = tensor.cpu(), values * sum(map(get_weight, range(world_size)))
        wrong_indices = (received != expected).nonzero()
        if len(wrong_indices):
            first_index = int(wrong_indices[0])
            send_report(
                "wrong",
                text=f"{len(wrong_indices)} of {element_count} values were wrong, "
                f"such as {float(received[first_index]):g} for {float(expected[first_index]):g}",
            )
            return None
        send_report("verified")
    return tensor


def measure_bandwidth(torch: Any, tensor: Any, world_size: int) -> float:
    dist = torch.distributed
    tensor.zero_()
    dist.all_reduce(tensor)  # synchronizes the ranks
    torch.cuda.synchronize()
    started_at = time.perf_counter()
    for _ in range(TIMED_ROUNDS):
        dist.all_reduce(tensor)
    torch.cuda.synchronize()
    elapsed_s = time.perf_counter() - started_at
    # Bus bandwidth, as nccl-tests defines it, is comparable with the speed of one link.
    return TIMED_ROUNDS * 4 * len(tensor) * 2 * (world_size - 1) / world_size / elapsed_s


def wait_for_all(store: Any, name: str, world_size: int) -> None:
    if store.add(f"count {name}", 1) == world_size:
        store.set(name, "1")
    store.wait([name])


def run_test(
    torch: Any, backend: str, rank: int, world_size: int, store_arguments: list[str]
) -> None:
    dist = torch.distributed
    is_multi_node = len(store_arguments) == 2
    if is_multi_node:
        store_timeout = timedelta(hours=1)  # launchpad enforces the real timeouts
        host, port = store_arguments[0], int(store_arguments[1])
        store = dist.TCPStore(
            host, port, world_size, rank == 0, store_timeout, wait_for_workers=False
        )
        send_report("connected")
        wait_for_all(store, "joined", world_size)
    else:
        # A FileStore, so that the rendezvous opens no listening port.
        store = dist.FileStore(store_arguments[0], world_size)
    send_report("joined")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    tensor = verify_all_reduce(torch, rank, world_size, backend == "nccl")
    if tensor is None:
        return
    send_report(
        "passed", bytes_per_s=0 if is_multi_node else measure_bandwidth(torch, tensor, world_size)
    )
    if is_multi_node:
        # A node that exited now could drop data that it is still sending.
        wait_for_all(store, "passed", world_size)
    send_report("released")
    dist.destroy_process_group()
    send_report("closed")


def main() -> None:
    program_directory = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [directory for directory in sys.path if directory != program_directory]
    backend, store_arguments = sys.argv[1], sys.argv[5:]
    local_rank, rank, world_size = map(int, sys.argv[2:5])
    # nccl2 binds a group to the device LOCAL_RANK, or else the global rank; it ignores set_device.
    os.environ["LOCAL_RANK"] = str(local_rank)
    send_report("started")
    try:
        import torch
        import torch.distributed as dist

        if not (dist.is_available() and getattr(dist, f"is_{backend}_available")()):
            raise RuntimeError(f"this build of torch has no {backend}")
        torch.set_num_threads(1)
        send_report("imported")
        if backend == "nccl":
            torch.cuda.set_device(local_rank)
            (torch.ones(1).cuda() + 1).cpu()
        send_report("ready")
        run_test(torch, backend, rank, world_size, store_arguments)
    except Exception as error:
        send_report("error", text=f"{type(error).__name__}: {error}"[:1000])
    # Exiting would fail the other ranks and hide which failed first. launchpad kills this process.
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
