"""What the job requires of this host: ranks, GPUs, dataloader workers and its backend."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from launchpad.errors import PreflightError
from launchpad.host.memory import read_text
from launchpad.preflight.facts.gpus import Gpu
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.network import spans_hosts
from launchpad.spec.job import JobSpec
lazy from launchpad.preflight.script_analysis import always_initializes_backend

ASSUMED_WORKER_COUNT = 2
_WORKERS_OPTION = r"(?:^| )(?:--|[\w.+]*\.)?(?:[a-z]+[-_])*workers[= ]([0-9]{1,4})(?= |$)"


class JobRequirements(NamedTuple):
    spec: JobSpec
    rank_count: int
    gpus: tuple[Gpu, ...]
    """The NVIDIA GPUs that the ranks would use."""
    uses_gpus: bool
    configured_worker_count: int | None
    previous_peak_bytes: int | None
    thorough: bool
    """Set by `doctor`, which also checks what a single-node run would not use."""

    @property
    def spans_hosts(self) -> bool:
        return spans_hosts(self.spec)

    @property
    def has_nvlink(self) -> bool:
        indices = {gpu.index for gpu in self.gpus}
        return any(indices.intersection(gpu.nvlink_peers) for gpu in self.gpus)

    @property
    def worker_count(self) -> int:
        return (
            ASSUMED_WORKER_COUNT
            if self.configured_worker_count is None
            else self.configured_worker_count
        )


def get_other_vendor(host: HostFacts) -> str | None:
    """Return the vendor of the job's accelerators if NVML does not describe them, else None."""
    torch, driver = host.python.torch, host.driver
    if torch and torch.other_vendor in host.hardware.possible_vendors:
        return torch.other_vendor
    if driver and driver.has_cuda_without_nvml:
        return "NVIDIA"
    if host.hardware.other_vendor == "NVIDIA Tegra" or not host.hardware.has_nvidia:
        return host.hardware.other_vendor
    return None


def find_allocation_variable(host: HostFacts) -> str | None:
    """Return the environment variable that shows that a scheduler allocated GPUs, if any."""
    for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if host.variables.get(name):
            return name
    if host.variables.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0"):
        return "SLURM_GPUS_ON_NODE"
    # CUDA images set `all` on any host, but only a device plugin sets UUIDs.
    is_allocated = host.variables.get("NVIDIA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
    return "NVIDIA_VISIBLE_DEVICES" if is_allocated else None


def mentions_only_gloo(host: HostFacts, spec: JobSpec) -> bool:
    arguments = " ".join(spec.args)
    backends = re.findall(r"\b(?:gloo|nccl)\b", arguments) or re.findall(
        r"\b(?:gloo|nccl)\b", host.python.script.text
    )
    return set(backends) == {"gloo"}


def compute_requirements(
    spec: JobSpec,
    host: HostFacts,
    previous_peak_bytes: int | None,
    thorough: bool,
    count_torch_devices: Callable[[], int],
) -> JobRequirements:
    torch, vendor = host.python.torch, get_other_vendor(host)
    is_cpu_build = bool(torch and torch.version and not torch.cuda)
    usable_gpus = () if vendor or is_cpu_build else host.visible.gpus
    needs_torch_count = vendor or (not (spec.gpus or is_cpu_build) and _cuda_may_disagree(host))
    needs_torch_count = needs_torch_count or spec.nproc_per_node == "xpu"
    rank_count = _count_ranks(
        spec, host, count_torch_devices if needs_torch_count else lambda: len(usable_gpus)
    )
    gpus = usable_gpus[: spec.gpus if isinstance(spec.gpus, int) else rank_count]
    has_unlisted_gpus = (
        host.hardware.has_nvidia and not is_cpu_build and (host.driver is None or bool(vendor))
    )
    uses_gpus = bool(gpus or has_unlisted_gpus or (torch and torch.other_vendor and vendor))
    return JobRequirements(
        spec,
        rank_count,
        gpus,
        uses_gpus,
        _find_worker_count(spec, host.python.script.text),
        previous_peak_bytes,
        thorough,
    )


def _cuda_may_disagree(host: HostFacts) -> bool:
    """Whether torch's device count, which torchrun uses, may differ from NVML's."""
    torch, driver = host.python.torch, host.driver
    if not (torch and torch.cuda and driver):
        return False
    if driver.error:
        return driver.error_code is not None  # a hung driver would hang torch too
    is_driver_too_old = bool(driver.cuda and driver.cuda[0] < torch.cuda[0])
    return is_driver_too_old or any(gpu.mig_instances is not None for gpu in host.visible.gpus)


def _count_cpus(host: HostFacts) -> int:
    """Count as the job's torchrun does: older versions ignore the CPU affinity mask."""
    torch = host.python.torch
    counts_all_cpus = torch and "os.cpu_count()" in read_text(
        f"{torch.directory}/distributed/run.py"
    )
    return (counts_all_cpus and os.cpu_count()) or host.system.cpu_count


def _count_ranks(spec: JobSpec, host: HostFacts, count_gpus: Callable[[], int]) -> int:
    requested = spec.nproc_per_node or spec.gpus or ("all" if spec.wrap else 1)
    if isinstance(requested, int):
        return requested
    if requested == "cpu":
        return _count_cpus(host)
    if isinstance(spec.gpus, int):
        return spec.gpus
    can_count = requested != "xpu" or (
        host.python.torch and host.python.torch.other_vendor == "Intel"
    )
    if can_count and (count := count_gpus()):
        return count
    if requested in ("gpu", "xpu") and not spec.gpus:
        raise PreflightError(
            f"--nproc-per-node {requested} starts a rank for each GPU, but torch can use none here",
            fix="run `launchpad doctor` to see why, or give a number of ranks",
        )
    return _count_cpus(host) if requested == "auto" else 1


def always_uses_backend(host: HostFacts, job: JobRequirements, backend: str) -> bool:
    """Whether the job will definitely communicate over `backend` with the current settings."""
    spec = job.spec
    if job.rank_count * spec.nodes == 1 or "PYTHON_EXEC" in host.variables:
        return False
    if backend == "nccl" and not (spec.gpus and len(job.gpus) >= job.rank_count):
        return False
    default_backend = "nccl" if job.uses_gpus else "gloo"
    if not spec.script:  # `doctor` without a script: assume any job of this size
        return backend == default_backend
    # A module's parent packages run first, and their source is not analyzed.
    is_one_file = not (spec.no_python or (spec.module and "." in spec.script))
    return is_one_file and always_initializes_backend(
        host.python.script.text, spec.args, backend, default_backend
    )


def _find_worker_count(spec: JobSpec, script_text: str) -> int | None:
    """Parse `--num-workers 8` or `data.num_workers=8`, or else a literal in the script."""
    counts = re.findall(_WORKERS_OPTION, " ".join(argument[:100] for argument in spec.args))
    counts = counts or re.findall(r"num_workers *= *([0-9]{1,4})\b", script_text)
    return max(map(int, counts), default=None)
