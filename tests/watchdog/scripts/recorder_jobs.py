"""Jobs that exercise the flight recorder, group timeouts and stalls before the first step."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from common import RANK, burn_cpu, init_group, train


def join_standin():
    import nccl2_standin  # noqa: F401

    dist.init_process_group("standin")


def mismatch_on_nccl2():
    join_standin()
    train(20)
    if RANK == 1:
        dist.barrier()  # line: barrier
    dist.all_reduce(torch.ones(2))  # line: all_reduce


def completed_mismatch_on_nccl2():
    join_standin()
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if RANK else torch.float32))
    train()


def raise_timeout():
    dist.init_process_group("gloo", timeout=timedelta(seconds=3))
    train()
    dist.set_timeout(timedelta(minutes=30))
    if RANK == 0:
        time.sleep(21)
    train()


def lower_timeout():
    init_group()
    train()
    burn_cpu(1.5)  # lets the probe sample the initial timeout
    dist.set_timeout(timedelta(seconds=8))
    if RANK == 0:
        time.sleep(3600)  # line: sleep
    train()


def wait_for_data():
    """The attempt cannot be repeated: `mkdir` would raise FileExistsError."""
    init_group()
    if RANK == 0:
        os.mkdir("experiment")
        wait_for_release()
    dist.barrier()
    train()


def wait_for_release():
    while not os.path.exists("go"):
        time.sleep(0.5)


def train_until_released():
    init_group()
    train(5)
    wait_for_release()


globals()[sys.argv[1]]()
dist.destroy_process_group()
