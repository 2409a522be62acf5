"""Collects all facts about a host that the checks use. None marks an unavailable fact."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from launchpad.host.memory import HostMemory, read_memory
from launchpad.preflight.facts import gpus, network, pci, python, rdma, stacks, system
from launchpad.preflight.helper_process import BackgroundTask
from launchpad.preflight.nccl_settings import NcclSettings, read_settings
from launchpad.spec.job import JobSpec

DISK_TIMEOUT_S = 3


class HostFacts(NamedTuple):
    python: python.PythonInfo
    hardware: gpus.Hardware
    driver: gpus.Driver | None
    """None without NVIDIA hardware, or if no selected check needs the driver."""
    visible: gpus.VisibleGpus
    settings: NcclSettings
    system: system.System
    memory: HostMemory
    network: network.Network | None
    rdma: rdma.Rdma | None
    has_rdma: bool
    disk: system.Disk | None
    stacks: stacks.PySpyStatus | None
    variables: dict[str, str]
    """The environment variables that select the job's GPUs, libraries and Python."""


_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "NVIDIA_VISIBLE_DEVICES",
    "SLURM_JOB_ID",
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS_ON_NODE",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHON_EXEC",
)


def collect_host_facts(
    spec: JobSpec,
    job_python: str,
    env: Mapping[str, str],
    check_ids: Collection[str],
    *,
    thorough: bool,
    root: Path,
) -> HostFacts:
    """Omit facts that only skipped checks need, because collecting them may be what hangs."""

    def start_task[T](
        check_id: str, timeout_s: float, function: Callable[[], T]
    ) -> BackgroundTask[T | None]:
        return BackgroundTask(function if check_id in check_ids else lambda: None, timeout_s)

    devices = pci.list_devices(root)
    hardware = gpus.find_hardware(root, devices)
    python_task = BackgroundTask(
        lambda: python.read_python(job_python, spec, env, hardware.has_nvidia), python.TIMEOUT_S + 5
    )
    disk_task = start_task(
        "disk", DISK_TIMEOUT_S, lambda: system.read_disk(spec.checkpoint_dir, spec.cwd)
    )
    py_spy_task = start_task(
        "stacks", 3 * stacks.TIMEOUT_S, lambda: stacks.read_py_spy_status(job_python, env, thorough)
    )
    spans_hosts = network.spans_hosts(spec)
    network_task = start_task("network-interface", 10, lambda: network.read_network(spans_hosts))
    must_count_gpus = isinstance(spec.nproc_per_node or spec.gpus, str)
    needs_driver = must_count_gpus or any(
        check_id.startswith(("gpu", "p2p")) for check_id in check_ids
    )
    driver = gpus.read_driver(root, env) if hardware.has_nvidia and needs_driver else None
    python_info = python_task.wait_for_result() or python.PythonInfo(
        job_python, error="reading its files timed out"
    )
    settings = read_settings(root, env, python_info.torch.nccl if python_info.torch else None)
    rdma_info = None
    if thorough or spans_hosts:
        rdma_info = start_task(
            "infiniband",
            rdma.TIMEOUT_S + 5,
            lambda: rdma.read_rdma(root, devices, settings, job_python, env),
        ).wait_for_result()
    return HostFacts(
        python_info,
        hardware,
        driver,
        gpus.get_visible_gpus(driver.gpus, env) if driver else gpus.VisibleGpus(),
        settings,
        system.read_system(root, env),
        read_memory(root, env),
        network_task.wait_for_result(),
        rdma_info,
        bool(pci.list_directory(root / "sys/class/infiniband")),
        disk_task.wait_for_result(),
        py_spy_task.wait_for_result(),
        {name: env[name] for name in _VARIABLES if name in env},
    )
