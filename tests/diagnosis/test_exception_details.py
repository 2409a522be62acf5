"""The details that the probe adds to a rank's exception, with a real DistributedDataParallel."""

import errno
import subprocess
import sys
import threading

import pytest

from launchpad.probe.exception_details import collect_exception_details

FROZEN_LATE = """
import torch, torch.distributed as dist
from torch import nn
from launchpad.probe.exception_details import collect_exception_details

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
layers = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abcde"})
layers["a"].requires_grad_(False)
layers["c"].weight = layers["b"].weight
layers.forward = lambda x: layers["e"](layers["d"](layers["b"](x)))
model = nn.parallel.DistributedDataParallel(layers)
layers["d"].requires_grad_(False)
with torch.no_grad():
    layers["e"].weight[0, 0] = float("inf")
try:
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
except RuntimeError as error:
    details = collect_exception_details(error)
    print(details["unused_parameters"], details["non_finite"])
    error.args = ("It looks like your LightningModule has parameters that were not used",)
    print(collect_exception_details(error)["unused_parameters"])
"""


def test_parameter_names_are_correct_with_tied_weights_and_a_layer_frozen_after_wrapping():
    set_long_timeout = "import launchpad.probe.exception_details as e; e._TIMEOUT_S = 100\n"
    result = subprocess.run(
        [sys.executable, "-c", set_long_timeout + FROZEN_LATE], capture_output=True, text=True
    )
    assert result.stdout == "['d.weight'] ['e.weight']\n['d.weight']\n", result.stderr


@pytest.mark.parametrize("threads", [True, False])
def test_full_disk_error_includes_disk_usage(tmp_path, monkeypatch, threads):
    def fail_to_start(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr("launchpad.probe.exception_details._TIMEOUT_S", 100)
    if not threads:
        monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    (disk,) = collect_exception_details(
        OSError(errno.ENOSPC, "No space", str(tmp_path / "last.pt"))
    )["disks"]
    assert disk["path"] == str(tmp_path) and disk["total"] >= disk["free"] > 0


def test_inspection_that_blocks_or_raises_returns_no_details(monkeypatch):
    released = threading.Event()

    class Stuck(Exception):
        def __str__(self):
            released.wait()
            raise ValueError

    monkeypatch.setattr("launchpad.probe.exception_details._TIMEOUT_S", 0.05)
    try:
        assert collect_exception_details(Stuck()) == {}
    finally:
        released.set()
    assert collect_exception_details(Stuck()) == {}
