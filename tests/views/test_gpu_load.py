"""GPU load sampling, through the real NVML bindings and a fake driver library."""

import asyncio
import json
import re
import time

import psutil
import pytest
from harness import DEADLINE_S, ROOT, wait_for

from launchpad.supervisor.agent.gpu_meter import GpuMeter

DRIVER = (ROOT / "tests" / "preflight" / "scripts" / "driver_libraries.py").read_text()
LOAD = """
def get_utilization(self, handle, rates):
    if MACHINE["fault"] == "hang":
        open(MACHINE["reached"], "w").close()
        time.sleep(3600)
    if MACHINE["fault"] == "crash":
        open(MACHINE["reached"], "w").close()
        os.kill(os.getpid(), 9)
    return set_fields(rates, gpu=get_gpu(handle)["busy"])

def get_processes(self, handle, count, found):
    users = get_gpu(handle).get("users", [])
    set_values(count, len(users))
    for entry, (pid, size) in zip(found or (), users):
        entry.pid, entry.usedGpuMemory = pid, size
    return 7 if users and found is None else 0

Nvml.nvmlDeviceGetUtilizationRates = get_utilization
Nvml.nvmlDeviceGetComputeRunningProcesses_v3 = get_processes
"""
JOB = """
import os, time, torch
torch.cuda._initialized = True
while not os.path.exists("go"):
    time.sleep(0.1)
os._exit(0)
"""


def write_fake_driver(workspace, fault=None):
    gpus = [
        {"uuid": f"GPU-{n}", "gb": 80, "used_mb": 1024 * (n + 1), "busy": 90 + n} for n in range(3)
    ]
    gpus[0]["users"], gpus[1]["users"] = [[77, 300]], [[77, 9000]]
    machine = {"init": 0, "gpus": gpus, "libcuda": None, "verbs_devices": None, "fault": fault}
    workspace.write(
        "driver/machine.json", json.dumps(machine | {"reached": f"{workspace.path}/in"})
    )
    # Only the meter's process has the GPUs: the job itself runs on the CPU.
    source = f"import sys\nif 'launchpad.host.gpu_load' in sys.orig_argv:\n exec({DRIVER + LOAD!r})"
    return str(workspace.write("driver/sitecustomize.py", source).parent)


def test_rank_is_mapped_to_its_most_used_gpu_or_else_its_local_rank(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", write_fake_driver(workspace))

    async def read_loads():
        meter, deadline = GpuMeter({"CUDA_VISIBLE_DEVICES": "GPU-2,0,1"}), time.time() + DEADLINE_S
        while not meter.get_load(1, 0) and time.time() < deadline:
            await asyncio.sleep(0.05)
        loads = [meter.get_load(*rank) for rank in ((1, 0), (2, 1), (77, 1), (4, 3))]
        meter.close()
        while psutil.Process().children() != children and time.time() < deadline:
            await asyncio.sleep(0.05)
        return loads

    children = psutil.Process().children()
    assert asyncio.run(read_loads()) == [
        *((90 + n, (n + 1) << 30, 80 << 30) for n in (2, 0, 1)),
        None,
    ]


@pytest.mark.parametrize("fault", [None, "hang", "crash"])
def test_top_shows_gpu_load_and_a_broken_driver_does_not_block_the_run(launch, workspace, fault):
    run = launch(
        workspace.write("job.py", JOB), env={"PYTHONPATH": write_fake_driver(workspace, fault)}
    )
    if fault:
        reached_at = wait_for(
            lambda: (workspace.path / "in").exists() and time.time(), "the driver"
        )
        run.wait(
            lambda: run.folder.read_live_status().get("time", 0) > reached_at, "a later live status"
        )
        assert "GPU" not in workspace.cli("top", check=True).stdout
    else:
        run.wait(
            lambda: any(rank["gpu"] for rank in run.folder.read_live_status().get("ranks", ())),
            "a GPU",
        )
        assert re.search(r"^0 .* 90% +1\.0G ", workspace.cli("top", check=True).stdout, re.M)
    (workspace.path / "go").touch()
    assert run.finish()["state"] == "succeeded"
    assert ("GPU memory per rank" in workspace.cli("report", "--html=-").stdout) == (not fault)
