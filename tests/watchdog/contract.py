"""Runs scripts/torch_contract.py as two ranks."""

import os
import subprocess
from pathlib import Path

from harness import DEADLINE_S, ROOT, wait_for

SCRIPT = Path(__file__).parent / "scripts" / "torch_contract.py"


def check_torch_contract(python, backend, directory, shares_gpu=False):
    """The ranks write their failed assertions to pytest's captured stderr."""
    processes = []
    try:
        for rank in ("0", "1"):
            env = {**os.environ, "PYTHONPATH": str(ROOT), "LOCAL_RANK": rank}
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            env |= {"NCCL_HOSTID": f"host{rank}"} if shares_gpu else {}
            command = [python, SCRIPT, backend, rank, directory / "store"]
            processes.append(subprocess.Popen(command, env=env))

        def has_ended():
            exit_codes = [process.poll() for process in processes]
            return any(exit_codes) or None not in exit_codes

        wait_for(has_ended, "the ranks to exit")
        assert [process.returncode for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait(DEADLINE_S)
