"""Jobs that hang, selected by name. The expected line ends in a comment with the job's name."""

import os
import re
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from common import RANK, init_group, save_checkpoint, train


def uneven_batches():
    train(5 if RANK == 2 else 6)
    dist.barrier()  # uneven_batches


def collective_on_rank_0_only():
    if RANK == 0:
        dist.broadcast(torch.ones(1), 0)  # collective_on_rank_0_only
    train()


def cycle_across_groups():
    all_ranks, pair = dist.new_group([0, 1, 2]), dist.new_group([1, 2])
    if RANK == 2:
        dist.all_reduce(torch.ones(1), group=pair)  # cycle_across_groups
    dist.all_reduce(torch.ones(1), group=all_ranks)


def idle_in_a_sub_group():
    pair = dist.new_group([1, 2])
    if RANK == 2:
        time.sleep(3600)  # idle_in_a_sub_group
    if RANK == 1:
        dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()


def receive_never_sent():
    if RANK == 1:
        dist.recv(torch.ones(1), 0)  # receive_never_sent
    dist.barrier()


def sleeping_sender():
    if RANK == 0:
        time.sleep(3600)  # sleeping_sender
    dist.recv(torch.ones(1), RANK - 1)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        if RANK == 1 and index == 3:
            time.sleep(3600)  # stuck_worker
        return index


def stuck_worker():
    # A forkserver's worker imports torch, which may take longer than the hang timeout.
    for _ in torch.utils.data.DataLoader(Images(), num_workers=1, multiprocessing_context="fork"):
        train(1)


def lock():
    mutex = threading.Lock()
    mutex.acquire()
    if RANK == 0:
        mutex.acquire()  # lock
    train()


def holds_the_gil():
    if RANK == 1:
        re.match(r"(a+)+$", "a" * 80 + "b")  # holds_the_gil
    train()


def stopped():
    if RANK == 2:
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped
    train()


def logging_thread():
    def print_forever():
        while True:
            print("still here")
            time.sleep(0.2)

    threading.Thread(target=print_forever, daemon=True).start()
    if RANK == 1:
        os.read(os.pipe()[0], 1)  # logging_thread
    train()


def at_exit():
    def block_exit():
        threading.Event().wait()  # at_exit

    if RANK == 1:
        threading.Thread(target=block_exit).start()
    dist.barrier()


def evaluates_past_the_timeout():
    if RANK == 0:
        while True:
            sum(range(10**6))  # evaluates_past_the_timeout
    train()


def nccl_times_out():
    """What torch's NCCL watchdog logs, a minute before it aborts."""
    line = (
        f"[E102 ProcessGroupNCCL.cpp:629] [Rank {RANK}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=6, OpType=ALLREDUCE, NumelIn=2, NumelOut=2, Timeout(ms)=600000) "
        "ran for 600042 milliseconds before timing out."
    )
    if RANK == 2:
        time.sleep(3600)
    threading.Timer(2, print, [line]).start()
    train()


def late_for_init():
    if RANK == 2:
        time.sleep(3600)  # late_for_init
    init_group()


def wrong_world_size():
    dist.init_process_group("gloo", world_size=4, rank=RANK)  # wrong_world_size


def sleeps_in_every_attempt():
    if RANK == 1:
        time.sleep(12)  # sleeps_in_every_attempt
    train()


name = sys.argv[1]
if name not in ("late_for_init", "wrong_world_size"):
    init_group()
    if len(sys.argv) > 2:
        torch.load(sys.argv[2])
    else:
        train(4)
        save_checkpoint()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" or name == "sleeps_in_every_attempt":
    globals()[name]()
if dist.is_initialized():
    dist.destroy_process_group()
