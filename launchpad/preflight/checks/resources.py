"""Checks shared memory, host RAM, the open file limit, CPUs and disk space."""

import math
import shlex

from launchpad.host.memory import MACHINE, SLURM
from launchpad.preflight.check_result import CheckMessages, report_ok, report_problem, report_skip
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.system import CAP_SYS_NICE
from launchpad.preflight.job_requirements import JobRequirements, mentions_only_gloo
from launchpad.units import format_size, pluralize

MB, GB = 1024**2, 1024**3
# Each worker prefetches two batches. 32 images of 224 x 224 floats take about 20 MB.
_SHM_PER_WORKER = 2 * 20 * MB
# NCCL maps 9.2 MB for each connection, and has about four connections per rank.
_SHM_PER_NCCL_RANK, _SHM_PER_NCCL_RANK_WITH_CUMEM = 40 * MB, 10 * MB
# The memory that torch uses before loading a model or data, without and with CUDA.
_MIN_RAM_PER_RANK, _MIN_RAM_PER_GPU_RANK = 200 * MB, GB


def _round_up_to_gb(size_bytes: float) -> int:
    return math.ceil(size_bytes / GB)


def _uses_cumem_host(host: HostFacts) -> bool:
    """Whether NCCL allocates its buffers outside /dev/shm. Docker blocks the NUMA calls used."""
    torch, driver = host.python.torch, host.driver
    if not (torch and torch.nccl and torch.cuda and driver and driver.cuda):
        return False
    is_supported = torch.nccl >= (2, 23) and driver.cuda >= (12, 6) and torch.cuda >= (12, 2)
    is_denied = host.system.container and not host.system.has_capability(CAP_SYS_NICE)
    is_enabled = host.settings.get_integer("NCCL_CUMEM_HOST_ENABLE", torch.nccl >= (2, 24))
    return bool(is_supported and is_enabled and not is_denied)


def _estimate_nccl_shm_bytes(host: HostFacts, job: JobRequirements) -> int:
    if len(job.gpus) < 2 or mentions_only_gloo(host, job.spec):
        return 0
    avoids_shm = _uses_cumem_host(host) or host.settings.get_integer("NCCL_SHM_DISABLE")
    return len(job.gpus) * (_SHM_PER_NCCL_RANK_WITH_CUMEM if avoids_shm else _SHM_PER_NCCL_RANK)


def estimate_shm_bytes(host: HostFacts, job: JobRequirements) -> int:
    return job.rank_count * job.worker_count * _SHM_PER_WORKER + _estimate_nccl_shm_bytes(host, job)


def get_shm_fix(host: HostFacts, required_bytes: int) -> str:
    size_gb = _round_up_to_gb(
        4 * required_bytes
    )  # batches are often larger, and unused capacity is free
    if host.system.container == "kubernetes":
        return (
            f"add to the pod volumes: "
            f"[{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {size_gb}Gi}}}}]"
            " and to its container volumeMounts: [{name: shm, mountPath: /dev/shm}]"
        )
    docker = f"docker run --shm-size={size_gb}g"
    if host.system.container:
        return f"start the container with `{docker}` (Compose: shm_size: {size_gb}gb)"
    return f"sudo mount -o remount,size={size_gb}G /dev/shm (for a container: {docker})"


def check_shm(host: HostFacts, job: JobRequirements) -> CheckMessages:
    shm, required_bytes = host.system.shm, estimate_shm_bytes(host, job)
    consumers = []
    if job.worker_count:
        assumed = " (assumed)" if job.configured_worker_count is None else ""
        consumers.append(f"{pluralize(job.worker_count, 'dataloader worker')}{assumed} per rank")
    if _estimate_nccl_shm_bytes(host, job):
        consumers.append("NCCL")
    requirement_text = (
        f"about {format_size(required_bytes)} is needed for {pluralize(job.rank_count, 'rank')}"
    )
    requirement_text += f", with {' and '.join(consumers)}"
    if not (shm and shm.writable):
        yield report_problem(
            f"/dev/shm is {'not writable' if shm else 'missing'}; dataloaders and NCCL need it",
            fix="sudo mkdir -p /dev/shm && sudo mount -t tmpfs -o mode=1777 tmpfs /dev/shm",
        )
    elif not shm.total_bytes:
        yield report_ok("/dev/shm has no size limit")
    elif shm.total_bytes < required_bytes:
        yield report_problem(
            f"the size of /dev/shm is {format_size(shm.total_bytes)}, but {requirement_text}",
            fix=get_shm_fix(host, required_bytes),
        )
    else:
        message = (
            f"/dev/shm has {format_size(shm.free_bytes)} free of {format_size(shm.total_bytes)}"
        )
        if shm.free_bytes < required_bytes:
            fix = "remove the files of finished jobs: `ls -lhS /dev/shm` lists the largest first"
            yield report_problem(f"{message}, but {requirement_text}", fix=fix)
        yield report_ok(message)


def _get_ram_fix(host: HostFacts, required_bytes: float) -> str:
    size_gb, source = _round_up_to_gb(required_bytes), host.memory.source
    if required_bytes <= host.memory.limit_bytes:
        return "free some: `ps -eo rss,pid,user,comm --sort=-rss | head` shows what uses it"
    if source == MACHINE:
        return f"use fewer ranks or dataloader workers, or a machine with {size_gb} GB"
    if source == SLURM or "SLURM_JOB_ID" in host.variables:
        return f"ask Slurm for --mem={size_gb}G"
    if host.system.container == "kubernetes":
        return f"give the container resources.limits: {{memory: {size_gb}Gi}}"
    if host.system.container:
        return f"docker run --memory={size_gb}g"
    return f"raise the limit to {size_gb} GB (systemd: MemoryMax={size_gb}G), or use fewer ranks"


def check_host_ram(host: HostFacts, job: JobRequirements) -> CheckMessages:
    memory, ranks_text = host.memory, pluralize(job.rank_count, "rank")
    message = f"{memory.source} is {format_size(memory.limit_bytes)}"
    free_text = f"{format_size(memory.available_bytes)} free"
    configured_bytes, peak_bytes = job.spec.ram_per_rank, job.previous_peak_bytes
    min_bytes = _MIN_RAM_PER_GPU_RANK if job.gpus else _MIN_RAM_PER_RANK
    if (
        configured_bytes
        and (required_bytes := configured_bytes * job.rank_count) > memory.available_bytes
    ):
        yield report_problem(
            f"the job needs {format_size(required_bytes)} of host RAM "
            f"({ranks_text} x {format_size(configured_bytes)}), "
            f"but {message}, with {free_text}",
            fix=_get_ram_fix(host, required_bytes),
            certain=required_bytes > memory.limit_bytes,
        )
    # A run that was OOM-killed at the limit has a peak just below it.
    elif (
        peak_bytes
        and (required_bytes := peak_bytes * job.rank_count) > 0.9 * memory.available_bytes
    ):
        yield report_problem(
            f"a rank of this script has used {format_size(peak_bytes)} of host RAM "
            f"(not GPU memory), so {ranks_text} may need {format_size(required_bytes)} or more, "
            f"but {message}, with {free_text}",
            fix=_get_ram_fix(host, 1.25 * required_bytes),
        )
    elif (required_bytes := min_bytes * job.rank_count) > memory.available_bytes:
        yield report_problem(
            f"torch alone takes about {format_size(required_bytes)} of host RAM in {ranks_text}, "
            f"but {message}, with {free_text}",
            fix=_get_ram_fix(host, 4 * required_bytes),
        )
    yield report_ok(
        f"{format_size(memory.available_bytes / job.rank_count)} free per rank; {message}"
    )


def check_open_files(host: HostFacts, job: JobRequirements) -> CheckMessages:
    soft, hard = host.system.open_files
    # Each tensor in transit from a worker uses a file descriptor, as does each peer connection.
    required_count = 512 + 32 * job.worker_count + 4 * job.rank_count * job.spec.nodes
    if soft < required_count:
        suggested_limit = max(65536, 2 * required_count)
        if hard >= required_count:
            fix = f"ulimit -n {min(suggested_limit, hard):.0f}"
        elif host.system.container == "docker":
            fix = f"docker run --ulimit nofile={suggested_limit}"
        else:
            fix = (
                f"add `* - nofile {suggested_limit}` to /etc/security/limits.conf, and log in again"
            )
        yield report_problem(
            f"a process may open {soft:.0f} files, but a rank needs about {required_count}", fix=fix
        )
    yield report_ok(f"a process may open {soft:.0f} files")


def check_cpus(host: HostFacts, job: JobRequirements) -> CheckMessages:
    system = host.system
    cpu_count = min(system.cpu_count, system.cpu_quota)
    message = f"the job may use {cpu_count:g} CPU{'' if cpu_count == 1 else 's'}"
    worker_count = job.rank_count * (job.configured_worker_count or 0)
    # Workers spend much of their time in I/O, so two per CPU are acceptable.
    if cpu_count < job.rank_count or 2 * cpu_count < worker_count:
        required_count = job.rank_count + worker_count
        if "SLURM_JOB_ID" in host.variables:
            fix = f"give both sbatch and srun --cpus-per-task={required_count}"
        elif system.container == "kubernetes":
            fix = f"give the container resources.limits: {{cpu: {required_count}}}"
        elif system.container and system.cpu_quota < system.cpu_count:
            fix = f"docker run --cpus={required_count}"
        else:
            fix = f"run on {required_count} CPUs"
        workers_text = f" and {worker_count} dataloader workers" if worker_count else ""
        yield report_problem(
            f"{message}, which will slow {pluralize(job.rank_count, 'rank')}{workers_text}",
            fix=f"{fix}, or use fewer {'workers' if cpu_count >= job.rank_count else 'ranks'}",
        )
    yield report_ok(f"{message} for {pluralize(job.rank_count, 'rank')}")


def check_disk(host: HostFacts, job: JobRequirements) -> CheckMessages:
    if not (host.disk and host.disk.space.total_bytes):
        yield report_skip("the file system did not report its size")
        return
    directory, space, newest_bytes = host.disk
    quoted = shlex.quote(str(directory))
    message = f"{directory} has {format_size(space.free_bytes)} free"
    if job.spec.checkpoint_dir and not space.writable:
        yield report_problem(
            f"this user cannot write checkpoints to {directory}",
            fix=f"choose another --checkpoint-dir, or see `ls -ld {quoted}`",
        )
    elif space.free_bytes < max(newest_bytes, GB):
        requirement_text = (
            f"the last checkpoint took {format_size(newest_bytes)}"
            if newest_bytes > GB
            else "checkpoints often need over 1 GB"
        )
        yield report_problem(
            f"{message}, but {requirement_text}, "
            "and a new one is written before an old one is deleted",
            fix=f"free disk space: `du -h -d1 {quoted} | sort -h` shows what is large",
        )
    yield report_ok(message)
