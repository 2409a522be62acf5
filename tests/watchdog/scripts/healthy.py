"""Jobs that are slow but finish, selected by name."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from common import RANK, NoOpOptimizer, burn_cpu, init_group, save_checkpoint, train

PAUSE_S = float(os.environ.get("PAUSE_S", 8))


def rank_0_evaluates():
    if RANK == 0:
        burn_cpu(PAUSE_S)
    dist.barrier()


def evaluates_every_epoch():
    for _ in range(2):
        train(20)
        rank_0_evaluates()


def sleeps():
    if RANK == 1:
        time.sleep(PAUSE_S)
    dist.barrier()


def all_sleep():
    time.sleep(PAUSE_S)


def child_does_the_work():
    if RANK == 0:
        loop = f"import time\nend = time.time() + {PAUSE_S}\nwhile time.time() < end: pass"
        subprocess.run([sys.executable, "-c", loop], check=True)
    dist.barrier()


def downloads():
    if RANK == 0:
        with open("download.bin", "wb", buffering=0) as file:
            for _ in range(int(PAUSE_S * 10)):
                file.write(bytes(8192))
                time.sleep(0.1)
    dist.barrier()


def async_overlapped():
    if RANK == 0:
        burn_cpu(PAUSE_S / 4)
    pending = dist.all_reduce(torch.ones(1), async_op=True)
    if RANK != 2:
        burn_cpu(PAUSE_S * 3 / 4)
    pending.wait()


def async_in_opposite_group_order():
    groups = [dist.new_group([0, 1, 2]), dist.new_group([0, 1, 2])]
    first, second = groups[::-1] if RANK == 0 else groups
    pending = [dist.all_reduce(torch.ones(1), group=first, async_op=True)]
    time.sleep(PAUSE_S)
    pending.append(dist.all_reduce(torch.ones(1), group=second, async_op=True))
    for handle in pending:
        handle.wait()


def async_pending_while_receiving():
    """Ranks 0 and 1 look as if they wait on each other, but rank 0 waits for slow rank 2."""
    one, other = dist.new_group([0, 1]), dist.new_group([0, 1])
    if RANK == 0:
        pending = dist.all_reduce(torch.ones(1), group=one, async_op=True)
        dist.irecv(torch.ones(1), 2).wait()
        dist.all_reduce(torch.ones(1), group=other)
        pending.wait()
    elif RANK == 1:
        dist.all_reduce(torch.ones(1), group=other)
        dist.all_reduce(torch.ones(1), group=one)
    else:
        burn_cpu(PAUSE_S)
        dist.send(torch.ones(1), 0)


def pipeline():
    for _ in range(2):
        if RANK > 0:
            dist.recv(torch.ones(1), RANK - 1)
        burn_cpu(PAUSE_S / 2 if RANK == 0 else 0.1)
        if RANK < 2:
            dist.send(torch.ones(1), RANK + 1)


def ddp_join():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join():
        for batch in range(2 + RANK):
            if batch == 3:
                burn_cpu(PAUSE_S)
            model(torch.ones(2)).sum().backward()


def uneven_all_to_all():
    if RANK == 2:
        burn_cpu(PAUSE_S)
    received = torch.empty(1 + 2 + 3)
    dist.all_to_all_single(received, torch.ones(3 * (RANK + 1)), [1, 2, 3], [RANK + 1] * 3)


def early_exit():
    pair = dist.new_group([0, 1])
    dist.barrier()
    if RANK == 0:
        burn_cpu(PAUSE_S)
    if RANK != 2:
        dist.all_reduce(torch.ones(1), group=pair)
    del pair
    dist.destroy_process_group()
    sys.exit(0)


def harmless_mismatch():
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if RANK == 1 else torch.float32))


def straggles():
    def load_batch():
        time.sleep(0.1 if RANK == 1 else 0.005)

    optimizer, stop = NoOpOptimizer(), torch.zeros(1)
    while not stop.item():
        load_batch()
        dist.all_reduce(stop.fill_(os.path.exists("go")))
        optimizer.step()


name = sys.argv[1]
init_group()
if name == "slow_first_step":
    rank_0_evaluates()
train()
save_checkpoint()
if name != "slow_first_step":
    globals()[name]()
train()
dist.destroy_process_group()
