"""A small training job that executes the test's commands, and logs each of its actions.

    job.py DIRECTORY SAVE_METHOD

DIRECTORY contains the files `command` and `log`, and the checkpoints in `out`.
"""

import collections
import ctypes
import hashlib
import json
import os
import signal
import sys
import time

job_directory, save_method = sys.argv[1:]
output_directory = os.path.join(job_directory, "out")
rank, step = int(os.environ["RANK"]), 0
attempt_id = "{TORCHELASTIC_RESTART_COUNT}:{MASTER_PORT}".format(**os.environ)
log_fd = os.open(os.path.join(job_directory, "log"), os.O_WRONLY | os.O_APPEND)
executed_command_ids, save_requests = set(), []
signal.signal(signal.SIGUSR1, lambda *_: save_requests.append(True))


def log_event(event, detail=""):
    os.write(log_fd, (json.dumps([attempt_id, rank, event, step, detail]) + "\n").encode())


def read_command():
    while True:
        with open(os.path.join(job_directory, "command")) as file:
            command = json.load(file)
        if command["attempt_id"] in (attempt_id, "any"):
            return command
        time.sleep(0.02)


def check_injection_point(point):
    command = read_command()
    is_due = point in ("importing", "loading") or step >= command["until"]
    if (
        is_due
        and [point, rank] == command["injection_point"]
        and command["id"] not in executed_command_ids
    ):
        executed_command_ids.add(command["id"])
        log_event("reached", command["id"])
        inject_fault(command["action"], command["id"])


def inject_fault(action, command_id):
    if action == "raise":
        raise ValueError("a bad batch")
    if action == "exit":
        sys.exit(7)
    if action == "segfault":
        ctypes.string_at(0)
    if action == "hang":
        time.sleep(3600)
    if action == "flood":
        output = b"loss 0.25\n" * 20_000 + b"\r 50%|##  |" * 20_000 + b"\xff\x1b[2J" * 300_000
        for _ in range(5):
            sys.stdout.buffer.write(output)
    while action == "wait" and read_command()["id"] == command_id:
        time.sleep(0.02)


log_event("arrived")
check_injection_point("importing")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

if save_method == "distributed":
    import torch.distributed.checkpoint as dcp


class MomentumOptimizer(torch.optim.Optimizer):
    """Skips `Optimizer.__init__`, whose imports take as long as torch itself."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self, gradient):
        momentum.mul_(0.9).add_(gradient)
        weights.sub_(0.01 * momentum)


class SaveTrigger:
    """Triggers the `saving` injection point when pickled, while the file is partly written."""

    def __reduce__(self):
        check_injection_point("saving")
        return collections.OrderedDict, ()


def compute_digest():
    return hashlib.sha256(weights.numpy().tobytes() + momentum.numpy().tobytes()).hexdigest()[:16]


def build_state():
    moments = {"param_groups": [{"params": [0]}], "state": {"sum": momentum}, "cue": SaveTrigger()}
    return {"model": {"weights": weights}, "optimizer": moments, "step": step}


def write_checkpoint():
    if save_method == "distributed":
        dcp.save(
            {**build_state(), f"own{rank}": weights}, checkpoint_id=f"{output_directory}/state"
        )
    elif save_method == "per-rank":
        torch.save(build_state(), f"{output_directory}/rank{rank}.pt")
    elif rank != 0:
        return
    elif save_method == "path":
        torch.save(build_state(), f"{output_directory}/last.pt")
    elif save_method == "file-object":
        with open(f"{output_directory}/last.pt", "wb") as file:
            torch.save(build_state(), file)
    elif save_method == "separate-files":
        for part in ("model", "optimizer"):
            torch.save(build_state()[part], f"{output_directory}/{part}.pt")
        with open(f"{output_directory}/meta.json", "w") as file:
            json.dump({"step": step}, file)
    elif save_method in ("numbered", "rotation"):
        for old in os.listdir(output_directory) if save_method == "rotation" else ():
            if old.startswith("step_"):
                os.remove(f"{output_directory}/{old}")
        torch.save(build_state(), f"{output_directory}/step_{step}.pt")


def save_checkpoint():
    log_event("saving")
    write_checkpoint()
    check_injection_point("saving")
    dist.barrier()
    log_event("saved")


def load_checkpoint(names):
    if save_method == "distributed":
        loaded = {**build_state(), f"own{rank}": weights.clone()}
        loaded["optimizer"]["cue"] = None
        dcp.load(loaded, checkpoint_id=f"{output_directory}/state")
        assert torch.equal(loaded[f"own{rank}"], loaded["model"]["weights"])
        return loaded
    if save_method == "separate-files":
        parts = {
            part: torch.load(f"{output_directory}/{part}.pt") for part in ("model", "optimizer")
        }
        with open(f"{output_directory}/meta.json") as file:
            return {**parts, **json.load(file)}
    name = f"rank{rank}.pt" if save_method == "per-rank" else max(names, key=lambda n: (len(n), n))
    return torch.load(f"{output_directory}/{name}")


dist.init_process_group("gloo")
check_injection_point("loading")
weights, momentum, optimizer = torch.zeros(20_000), torch.zeros(20_000), MomentumOptimizer()
checkpoint_names = [name for name in os.listdir(output_directory) if not name.startswith(".")]
if checkpoint_names:
    loaded = load_checkpoint(checkpoint_names)
    weights, momentum = loaded["model"]["weights"], loaded["optimizer"]["state"]["sum"]
    step = loaded["step"]
log_event("started", compute_digest())
held_command_id = None
while True:
    check_injection_point("step")
    command = read_command()
    has_arrived = step >= command["until"]
    votes = torch.tensor(
        [len(save_requests), has_arrived, has_arrived and command["finish"]]
    ).float()
    dist.all_reduce(votes)
    if votes[0]:
        save_requests.clear()
        save_checkpoint()
    if votes[2] == dist.get_world_size():
        break
    if votes[1]:  # the all_reduce above shows progress to the watchdog
        if has_arrived and held_command_id != command["id"]:
            held_command_id = command["id"]
            log_event("holding", held_command_id)
        time.sleep(0.05)
        continue
    step += 1
    target = torch.randn(len(weights), generator=torch.Generator().manual_seed(2 * step + rank))
    gradient = weights.tanh() - target
    dist.all_reduce(gradient)
    optimizer.step(gradient)
    log_event("stepped", compute_digest())
    if step % 2 == 0:
        save_checkpoint()
log_event("finished", compute_digest())
check_injection_point("exiting")
dist.destroy_process_group()
