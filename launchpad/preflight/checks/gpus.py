"""Checks the GPU count, compatibility with the job's torch, free memory and health."""

import re

from launchpad.preflight.check_result import (
    CheckMessage,
    CheckMessages,
    report_ok,
    report_problem,
    report_skip,
)
from launchpad.preflight.facts.gpus import Driver, Gpu
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.python import format_version
from launchpad.preflight.job_requirements import (
    JobRequirements,
    find_allocation_variable,
    get_other_vendor,
)
from launchpad.units import format_duration, format_size, pluralize

_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND, _VERSION_MISMATCH = 9, 12, 18  # from nvml.h
_FIRST_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
_REINSTALL_FIX = "install a build of torch for {}: see https://pytorch.org/get-started/locally/"
# The Xids that indicate a hardware fault. Most others are caused by a faulty program.
_HARDWARE_XIDS = {
    48: "a double-bit memory error",
    64: "memory that could not be remapped",
    74: "an NVLink error",
    79: "it fell off the bus",
    92: "a high rate of single-bit memory errors",
    95: "an uncontained memory error",
    119: "its system processor timed out",
    120: "an error of its system processor",
    140: "an unrecovered memory error",
}
# The values of nvmlDeviceGpuRecoveryAction_t that `nvidia-smi -r` does not satisfy.
_RECOVERY_ACTIONS = {
    2: ("a reboot of the node", "reboot the node; a GPU reset is not enough"),
    3: ("its peer-to-peer traffic drained", "stop every job that uses this node's GPUs"),
    5: ("its IMEX domain recovered", "see `nvidia-imex-ctl -N`, and tell the administrators"),
    6: ("a bus reset", "have the administrators reset its PCI bus, or reboot the node"),
    7: ("a reboot of the system", "reboot the system; a GPU reset is not enough"),
}


def check_gpus(host: HostFacts, job: JobRequirements) -> CheckMessages:
    are_gpus_requested = job.spec.gpus is not None
    torch, driver = host.python.torch, host.driver
    if vendor := get_other_vendor(host):
        if are_gpus_requested and torch and not job.uses_gpus and vendor == "AMD":
            yield report_problem(
                f"this machine has an AMD GPU, but torch {torch.version} is not built for ROCm, "
                f"so the job runs as {pluralize(job.rank_count, 'CPU rank')}",
                fix=_REINSTALL_FIX.format("ROCm"),
            )
        yield report_skip(f"this machine has {vendor} hardware that NVML does not describe")
    elif driver is None:
        yield _report_no_hardware(host, job)
    elif driver.error:
        yield report_problem(
            f"this machine has NVIDIA hardware, but its driver does not work: {driver.error}",
            fix=_get_driver_fix(host, driver),
            certain=are_gpus_requested,
        )
    else:
        yield from _check_gpu_count(host, job, driver)


def _report_no_hardware(host: HostFacts, job: JobRequirements) -> CheckMessage:
    if job.spec.gpus and (variable := find_allocation_variable(host)):
        return report_problem(
            f"GPUs were allocated ({variable}={host.variables[variable][:100]}), "
            "but this machine shows no GPU hardware",
            fix="tell the cluster's administrators; for CPU ranks use --nproc-per-node, not --gpus",
            certain=True,
        )
    if job.spec.gpus and not (job.thorough and job.spec.gpus == "all"):
        message = (
            f"this machine has no GPU, so the job runs as {pluralize(job.rank_count, 'CPU rank')}"
        )
        return report_problem(message, fix="")
    return report_skip("this machine has no GPU")


def _get_driver_fix(host: HostFacts, driver: Driver) -> str:
    if driver.error_code == _VERSION_MISMATCH:
        return "the driver was updated while in use: reboot"
    if driver.error_code is None:
        return "see `sudo dmesg | grep NVRM`; if `nvidia-smi` hangs too, reboot"
    if host.system.container or driver.error_code not in (_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND):
        return _get_allocation_fix(host, 1) or "see `nvidia-smi` and `sudo dmesg | grep NVRM`"
    return "install NVIDIA's driver, or load it: sudo modprobe nvidia"


def _get_allocation_fix(host: HostFacts, count: int) -> str:
    if "SLURM_JOB_ID" in host.variables:
        return f"ask Slurm for --gpus-per-node={count}"
    if host.system.container == "kubernetes":
        return f"give the container resources.limits: {{nvidia.com/gpu: {count}}}"
    return "start the container with `docker run --gpus all`" if host.system.container else ""


def _check_gpu_count(host: HostFacts, job: JobRequirements, driver: Driver) -> CheckMessages:
    visible, requested_gpus, torch = host.visible, job.spec.gpus, host.python.torch
    visible_devices = host.variables.get("CUDA_VISIBLE_DEVICES")
    required_count = requested_gpus if isinstance(requested_gpus, int) else 1
    visible_count = len(visible.gpus)
    if requested_gpus and visible_count < required_count:
        message = f"the job needs {pluralize(required_count, 'GPU')}, but sees {visible_count}"
        fixes = [
            f"use --gpus {visible_count}" if visible_count else "",
            _get_allocation_fix(host, required_count),
        ]
        if visible_devices is not None and visible_count < len(driver.gpus):
            message += (
                f" of {len(driver.gpus)}, through CUDA_VISIBLE_DEVICES={visible_devices[:200]}"
            )
            fixes.append("" if find_allocation_variable(host) else "unset CUDA_VISIBLE_DEVICES")
        elif host.hardware.nvidia_pci_count > len(driver.gpus):
            message += f"; the PCI bus has {host.hardware.nvidia_pci_count}"
        yield report_problem(
            message + (f": {visible.error}" if visible.error else ""),
            fix=", or ".join(filter(None, fixes)) or "see `sudo dmesg | grep NVRM`",
            certain=True,
        )
    elif visible.error:
        yield report_problem(
            f"in CUDA_VISIBLE_DEVICES, {visible.error}",
            fix="list indices or UUIDs from `nvidia-smi -L`, with commas between",
        )
    if visible_count and torch and torch.version and not torch.cuda:
        yield report_problem(
            f"torch {torch.version} in {host.python.path} is built without CUDA, which GPUs need",
            fix=_REINSTALL_FIX.format("CUDA"),
            certain=bool(requested_gpus),
        )
    yield from _check_mig(host, job)
    for gpu in job.gpus:
        if gpu.prohibited:
            yield report_problem(
                f"GPU {gpu.index} is in the compute mode Prohibited, so no program can use it",
                fix=f"sudo nvidia-smi -i {gpu.index} -c DEFAULT",
                certain=_are_gpus_required(host, job),
            )
    if not job.gpus:
        yield report_skip("the job sees no GPU")
    names = [gpu.name for gpu in job.gpus]
    yield report_ok(", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)))


def _check_mig(host: HostFacts, job: JobRequirements) -> CheckMessages:
    mig_gpus = [gpu for gpu in job.gpus if gpu.mig_instances is not None]
    for gpu in mig_gpus:
        if not gpu.mig_instances:
            yield report_problem(
                f"GPU {gpu.index} is in MIG mode with no instance, so CUDA cannot use it",
                fix=f"sudo nvidia-smi -i {gpu.index} -mig 0",
                certain=_are_gpus_required(host, job),
            )
    if any(gpu.mig_instances for gpu in mig_gpus) and len(job.gpus) > 1:
        yield report_problem(
            "the job's GPUs include MIG instances, of which a process may see only one, "
            "and NCCL needs whole GPUs",
            fix=f"use --gpus 1, or whole GPUs: sudo nvidia-smi -i {mig_gpus[0].index} -mig 0",
        )


def _are_gpus_required(host: HostFacts, job: JobRequirements) -> bool:
    """Whether a fault in one of `job.gpus` will definitely affect the job."""
    uses_all_gpus = "CUDA_VISIBLE_DEVICES" not in host.variables and job.gpus == host.visible.gpus
    return bool(job.spec.gpus) and (host.visible.is_order_known or uses_all_gpus)


def _skip_without_gpus(job: JobRequirements) -> CheckMessage:
    return report_skip("NVML does not describe its GPUs" if job.uses_gpus else "the job has no GPU")


def check_gpu_build(host: HostFacts, job: JobRequirements) -> CheckMessages:
    torch, driver = host.python.torch, host.driver
    if not (job.gpus and driver):
        yield _skip_without_gpus(job)
        return
    if not (torch and torch.cuda and driver.cuda):
        yield report_skip("the CUDA version of torch or of the driver is not known")
        return
    # Any driver of a major version runs programs built with a later minor version of it.
    if driver.cuda[0] < torch.cuda[0]:
        min_driver = _FIRST_DRIVER_FOR_CUDA.get(torch.cuda[0])
        yield report_problem(
            f"driver {driver.version} supports CUDA {format_version(driver.cuda)}, "
            f"but torch {torch.version} needs CUDA {torch.cuda[0]}",
            fix=f"update the driver{f' to {min_driver} or newer' if min_driver else ''}, or "
            + _REINSTALL_FIX.format(f"CUDA {driver.cuda[0]}"),
            certain=bool(job.spec.gpus),
        )
    if not torch.architectures:
        yield report_skip(
            f"the driver supports torch {torch.version}, whose architectures could not be read"
        )
        return
    for name, capability in {gpu.name: gpu.capability for gpu in job.gpus}.items():
        if capability and not any(_is_compatible(code, capability) for code in torch.architectures):
            architecture = "sm_{}{}".format(*capability)
            yield report_problem(
                f"{name} is {architecture}, but torch {torch.version} has kernels only for "
                + " ".join(torch.architectures),
                fix=_REINSTALL_FIX.format(architecture),
                # A single name may be an unrelated string in the library.
                certain=_are_gpus_required(host, job) and len(torch.architectures) > 1,
            )
    yield report_ok(f"driver {driver.version} and these GPUs support torch {torch.version}")


def _is_compatible(code: str, capability: tuple[int, int]) -> bool:
    """Whether `code` runs on a GPU with compute capability `capability`.

    A binary runs on later GPUs of the same major version, PTX on all later GPUs, and code with the
    suffix `a` only on that exact architecture.
    """
    kind, number, suffix = re.findall(r"(sm|compute)_([0-9]+)([a-z]?)", code)[0]
    built_capability = divmod(int(number), 10)
    if suffix == "a":
        return built_capability == capability
    return built_capability <= capability and (
        built_capability[0] == capability[0] or (kind == "compute" and not suffix)
    )


def _is_busy(gpu: Gpu) -> bool:
    """The threshold allows for the memory that a desktop and the driver itself use."""
    return gpu.used_bytes > max(2 * 1024**3, gpu.total_bytes // 10)


def check_gpu_memory(host: HostFacts, job: JobRequirements) -> CheckMessages:
    non_mig_gpus = [gpu for gpu in job.gpus if gpu.total_bytes and gpu.mig_instances is None]
    if not non_mig_gpus:
        yield (
            report_skip("NVML reports no memory usage for these GPUs")
            if job.gpus
            else _skip_without_gpus(job)
        )
        return
    idle_gpus = [gpu for gpu in host.visible.gpus if gpu.total_bytes and not _is_busy(gpu)]
    idle_gpus = [gpu for gpu in idle_gpus if not (gpu.exclusive and gpu.process_count)]
    fix = "list the processes with `nvidia-smi`"
    if len(idle_gpus) >= len(job.gpus) and not find_allocation_variable(host):
        names = (str(gpu.index) if host.visible.is_order_known else gpu.uuid for gpu in idle_gpus)
        fix += ", or use idle GPUs: export CUDA_VISIBLE_DEVICES=" + ",".join(names)
    if busy_gpus := list(filter(_is_busy, non_mig_gpus)):
        usage_texts = (
            f"{format_size(gpu.used_bytes)} of GPU {gpu.index}'s {format_size(gpu.total_bytes)}"
            for gpu in busy_gpus
        )
        yield report_problem("other processes use " + ", ".join(usage_texts), fix=fix)
    for gpu in non_mig_gpus:
        if gpu.exclusive and gpu.process_count:
            yield report_problem(
                f"GPU {gpu.index} allows one process at a time, and is in use", fix=fix
            )
    min_free_bytes = min(gpu.total_bytes - gpu.used_bytes for gpu in non_mig_gpus)
    yield report_ok(f"at least {format_size(min_free_bytes)} free on each GPU")


def check_gpu_health(host: HostFacts, job: JobRequirements) -> CheckMessages:
    if not (job.gpus and host.driver):
        yield _skip_without_gpus(job)
        return
    for gpu in host.driver.gpus:
        if gpu.error:
            yield report_problem(
                f"GPU {gpu.index} does not respond: {gpu.error}",
                fix="reboot; if it recurs, have the card, its power and its cooling checked",
                certain=gpu in job.gpus and _are_gpus_required(host, job),
            )
    for gpu in dict.fromkeys(job.gpus):
        reset_fix = f"with the GPU idle: sudo nvidia-smi -r -i {gpu.index}"
        if gpu.remapping_failed:
            yield report_problem(
                f"GPU {gpu.index} has faulty memory that it could not remap",
                fix="leave it out with CUDA_VISIBLE_DEVICES, and have it replaced",
            )
        elif gpu.recovery_action in _RECOVERY_ACTIONS:
            requirement, fix = _RECOVERY_ACTIONS[gpu.recovery_action]
            yield report_problem(f"GPU {gpu.index} needs {requirement} after a fault", fix=fix)
        elif gpu.needs_reset or gpu.recovery_action:
            yield report_problem(f"GPU {gpu.index} needs a reset after a fault", fix=reset_fix)
        elif gpu.uncorrected_errors:
            errors = pluralize(gpu.uncorrected_errors, "uncorrected memory error")
            yield report_problem(
                f"GPU {gpu.index} has had {errors} since its driver started", fix=reset_fix
            )
    if all(gpu.uncorrected_errors is None for gpu in job.gpus):
        yield report_skip("the GPUs respond, but do not count memory errors")
    yield report_ok("no uncorrected memory errors, and no reset pending")


def check_gpu_xid(host: HostFacts, job: JobRequirements) -> CheckMessages:
    if not (job.gpus and host.driver):
        yield _skip_without_gpus(job)
        return
    if host.driver.xids is None:
        yield report_skip("the kernel's log cannot be read; try `sudo dmesg | grep Xid`")
        return
    for gpu in dict.fromkeys(job.gpus):
        latest_xids = {
            xid.code: xid for xid in host.driver.xids if xid.pci_address == gpu.pci_address
        }
        for code in sorted(latest_xids.keys() & _HARDWARE_XIDS):
            yield report_problem(
                f"GPU {gpu.index} reported Xid {code}, {_HARDWARE_XIDS[code]}, "
                f"{format_duration(latest_xids[code].age_s)} ago",
                fix=f"sudo nvidia-smi -r -i {gpu.index}, or reboot; report it if it recurs",
            )
    yield report_ok("no hardware Xid in the last day")
