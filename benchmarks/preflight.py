"""Times the preflight checks on this machine, and on a simulated host with GPUs and InfiniBand.

    python benchmarks/preflight.py

Each sample is a fresh process, and includes preflight's imports. The simulated host is that of the
tests, with eight GPUs. Its NVML returns immediately, so a real driver's latency is not included.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import pytest

sys.path.remove(str(Path(__file__).resolve().parent))  # this file would shadow tests/preflight
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from preflight.machines import H100, Machine

from launchpad.host.memory import read_memory

SAMPLES = 15
LAUNCH_SCRIPT = """
import json, os, sys, time
from pathlib import Path
from launchpad.spec.job import JobSpec
options, root, env = json.loads(sys.argv[1])
spec = JobSpec(script="train.py", **options)
started_at = time.perf_counter()
from launchpad.preflight.launch_checks import check_before_run
result = check_before_run(spec, sys.executable, env, None, lambda line: None, Path(root))
print(json.dumps([time.perf_counter() - started_at, result.check_records[-1]["message"]]))
"""


def measure_launch(machine, options, root, env):
    command = [sys.executable, "-c", LAUNCH_SCRIPT, json.dumps([options, str(root), env])]
    return json.loads(subprocess.check_output(command, cwd=machine.cwd))


def print_result(name, seconds, target_ms):
    ms = statistics.median(seconds) * 1000
    verdict = "met" if ms < target_ms else "MISSED"
    print(f"{name:48} {ms:8.2f} ms   target under {target_ms} ms: {verdict}")


def main():
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        machine = Machine(Path(directory), patch).add_gpus(8, H100, switch=True)
        for index in range(8):
            machine.add_adapter(index)
        for index in range(300):  # a large server's bus
            address = f"0000:{0x80 + index // 32:02x}:{index % 32:02x}.0"
            machine.add_pci_device(["pci0000:80", address], "0x8086", "0x088000")
        machine.make_spec()
        script = "".join(f"def step_{n}(x):\n    return x * {n} + 1\n" for n in range(250))
        (machine.cwd / "train.py").write_text(script)

        local = ({"nproc_per_node": 2, "skip_checks": "p2p"}, "/", dict(os.environ))
        job = {"gpus": 2, "nodes": 2}
        passive = ({**job, "skip_checks": "p2p"}, machine.root, machine.env)
        cached = (job, machine.root, machine.env)
        first_s, _ = measure_launch(machine, *cached)
        rounds = [
            [measure_launch(machine, *case) for case in (local, passive, cached)]
            for _ in range(SAMPLES)
        ]
        assert all("in an earlier test" in row[2][1] for row in rounds), "the cache was not used"

    print_result("passive checks, this machine", [row[0][0] for row in rounds], 80)
    print_result("passive checks, simulated host", [row[1][0] for row in rounds], 300)
    print_result(
        "a cached communication test, in addition", [row[2][0] - row[1][0] for row in rounds], 10
    )
    print_result("read_memory", [s / 200 for s in timeit.repeat(read_memory, number=200)], 1)
    print(f"{'first launch, testing 2 gloo ranks':48} {first_s * 1000:8.0f} ms")


if __name__ == "__main__":
    main()
