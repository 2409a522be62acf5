"""A job that timestamps each of its phases, crashes in attempt 0, and hangs in attempt 1."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

STEPS, SAVE_INTERVAL, STEP_S, SAVE_S = 90, 30, 0.1, 1.5
FAULTS = {0: ("crash", 59), 1: ("hang", 89)}
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])


class NoOpOptimizer(torch.optim.Optimizer):
    """Leaves out `Optimizer.__init__`, whose imports take as long as torch's."""

    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})

    def step(self):
        pass


class SlowToSave:
    def __reduce__(self):
        time.sleep(SAVE_S)
        return set, ()


def record_time(phase, step):
    with open("timestamps", "a") as file:
        file.write(f"{attempt} {phase} {step} {time.time()}\n")


def load_batch(step):
    fault, fault_step = FAULTS.get(attempt, (None, None))
    if rank == 1 and step == fault_step:
        record_time(fault, step)
        print("<script>document.title = 'ran'</script> wandb.api_key=hunter2-hunter2", flush=True)
        print("logged in with", sys.argv[2], "and", os.environ["JOB_API_KEY"], flush=True)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600)
    time.sleep(STEP_S)


def save(step):
    record_time("save-began", step)
    state = {"model": {"w": torch.zeros(4)}, "optimizer": {"state": {}, "param_groups": []}}
    torch.save({**state, "step": step, "ballast": SlowToSave()}, "checkpoint.pt")
    record_time("save-ended", step)


def main():
    dist.init_process_group("gloo")
    optimizer, completed_steps = NoOpOptimizer(), 0
    if os.path.exists("checkpoint.pt"):
        completed_steps = torch.load("checkpoint.pt", weights_only=False)["step"]
    dist.barrier()
    if rank == 0:
        record_time("began", completed_steps)
    for step in range(completed_steps + 1, STEPS + 1):
        load_batch(step)
        dist.all_reduce(torch.zeros(4))
        optimizer.step()
        if rank == 0:
            record_time("stepped", step)
            if step % SAVE_INTERVAL == 0:
                save(step)
        dist.barrier()
    dist.destroy_process_group()


main()
