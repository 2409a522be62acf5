"""These tests need an NVIDIA GPU. LAUNCHPAD_GPU_PYTHON selects the job's interpreter."""

import os
import subprocess
import sys

import pynvml
import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU; see scripts/test-gpu")


@pytest.fixture(scope="session")
def gpu_python():
    return os.environ.get("LAUNCHPAD_GPU_PYTHON", sys.executable)


@pytest.fixture(scope="session", autouse=True)
def gpu_count(gpu_python):
    """Skips without a GPU, even under LAUNCHPAD_TEST_EVERYTHING; scripts/test-gpu fails instead."""
    report_missing = pytest.fail if os.environ.get("LAUNCHPAD_TEST_GPU") else pytest.skip
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        report_missing(f"needs an NVIDIA GPU: {error}")
    program = "import torch; print(torch.cuda.device_count())"
    count = int(subprocess.check_output([gpu_python, "-c", program]))
    if not count:
        report_missing(f"needs a GPU that the torch of {gpu_python} can use")
    return count
