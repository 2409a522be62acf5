"""A `torch` package that loads the real one, with the CPU for a GPU and gloo for NCCL.

FAULT selects how rank 1's all-reduce fails, unless each NAME=value in WORKAROUND is set.
"""

import importlib
import os
import signal
import sys

site_packages = os.path.dirname(os.path.dirname(__file__))
sys.path.remove(site_packages)
del sys.modules["torch"]
torch = importlib.import_module("torch")
dist = torch.distributed
real_init, real_all_reduce = dist.init_process_group, dist.all_reduce


def append_line(name, text):
    with open(os.path.join(site_packages, name), "a") as file:
        file.write(f"{text}\n")


def all_reduce(tensor):
    workaround = [setting.split("=") for setting in os.environ.get("WORKAROUND", "NONE=1").split()]
    has_workaround = all(os.environ.get(name) == value for name, value in workaround)
    fault = None if has_workaround or dist.get_rank() == 0 else os.environ.get("FAULT")
    if fault == "hang":
        append_line("hanging", os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)  # only SIGKILL can terminate it
    if fault == "shm":
        segment = os.environ["SEGMENT"]
        torch.kept = torch.from_file(segment, shared=True, size=1024)
        print(f"host:1:1 [1] misc/shmutils.cc:72 NCCL WARN failed to extend {segment}", flush=True)
        raise RuntimeError("NCCL error: unhandled system error")
    real_all_reduce(tensor)
    if fault == "zeros" and len(tensor) > 100:
        tensor[100:].zero_()


append_line("ranks", f"{os.getpid()} {sys.path}")
torch.Tensor.cuda = lambda tensor: tensor
torch.cuda.set_device = lambda index: append_line(
    "devices", f"{index} {os.environ.get('LOCAL_RANK')}"
)
torch.cuda.synchronize = lambda: None
dist.is_nccl_available = lambda: True
dist.init_process_group = lambda backend, **options: real_init("gloo", **options)
dist.all_reduce = all_reduce
