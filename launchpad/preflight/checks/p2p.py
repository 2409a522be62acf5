"""Reports the communication test's result, and explains a failure with facts about the host."""

from collections.abc import Iterator

from launchpad.preflight.all_reduce_runner import AllReduceResult
from launchpad.preflight.check_result import CheckMessages, report_ok, report_problem, report_skip
from launchpad.preflight.checks.resources import estimate_shm_bytes, get_shm_fix
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.python import parse_version
from launchpad.preflight.job_requirements import (
    JobRequirements,
    always_uses_backend,
    get_other_vendor,
    mentions_only_gloo,
)
from launchpad.preflight.nccl_settings import find_p2p_disabling_variable
from launchpad.preflight.workarounds import WorkaroundSearch, format_settings
from launchpad.units import format_size

# GB/s of one lane in one direction, by generation.
_PCIE_LANE_GB_PER_S = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
# Hangs of GeForce cards are reported on drivers from 525 to 560.
_MIN_GEFORCE_DRIVER = (570,)


def get_skip_reason(host: HostFacts, job: JobRequirements) -> str | None:
    if get_other_vendor(host):
        return "the communication test covers only GPUs that NVML describes"
    if len(job.gpus) < 2 or job.rank_count < 2:
        return "it requires two GPUs"
    if any(gpu.mig_instances is not None for gpu in job.gpus):
        return "NCCL does not run across MIG instances"
    if mentions_only_gloo(host, job.spec):
        return "the job asks for gloo, not NCCL"
    return None


def check_p2p(
    host: HostFacts, job: JobRequirements, search: WorkaroundSearch | str
) -> CheckMessages:
    """`search` is the communication test's result, or the reason why the test was skipped."""
    disabling_variable = find_p2p_disabling_variable(host.settings)
    if disabling_variable and job.has_nvlink:
        yield report_problem(
            f"{host.settings.format_setting(disabling_variable)} "
            "leaves NVLink unused between these GPUs"
            + (f", which offers {speed}" if (speed := _format_link_speed(job)) else ""),
            fix=f"{host.settings.format_unset_fix(disabling_variable)}; "
            "launchpad then tests whether peer-to-peer works",
        )
    if isinstance(search, str):
        yield report_skip(search)
        return
    baseline = search.baseline
    subject = f"an all-reduce over {len(job.gpus)} GPUs"
    failure = f"{subject} {baseline.outcome.value} ({baseline.detail})"
    if baseline.outcome is AllReduceResult.PASSED:
        cache_text = " in an earlier test" if search.cached else ""
        yield report_ok(
            f"{subject} gave correct values "
            f"at {_format_bandwidth(baseline.bytes_per_s)}{cache_text}"
        )
    elif baseline.outcome is AllReduceResult.NOT_RUN:
        yield report_skip(failure)
    elif baseline.outcome is AllReduceResult.NO_CUDA:
        yield report_problem(
            f"the ranks of a test could not start CUDA: {baseline.detail}",
            fix="look at `nvidia-smi`; with NVSwitch, also `systemctl status nvidia-fabricmanager`",
        )
    elif search.passing_test and not search.workaround:
        yield report_problem(
            f"{failure}, but passed on a second try, so nothing is changed",
            fix="run `launchpad doctor` again to see whether it recurs",
            evidence=_collect_evidence(host, job),
        )
    else:
        yield from _report_failure(host, job, search, failure)


def _report_failure(
    host: HostFacts, job: JobRequirements, search: WorkaroundSearch, failure: str
) -> CheckMessages:
    evidence = list(_collect_evidence(host, job))
    if search.ineffective:
        evidence.append(
            "tried without success: "
            + "; ".join(format_settings(workaround.settings) for workaround in search.ineffective)
        )
    certain = always_uses_backend(host, job, "nccl")
    if not (search.workaround and search.passing_test):
        is_unkillable = search.baseline.is_unkillable
        yield report_problem(
            f"{failure}, and "
            + ("its ranks cannot be killed" if is_unkillable else "no workaround was found"),
            fix="reboot this machine: its driver is stuck"
            if is_unkillable
            else "remove any cause named above; run the job with NCCL_DEBUG=INFO for NCCL's log",
            certain=certain and (is_unkillable or not search.inconclusive),
            evidence=evidence,
        )
        return
    settings_text = format_settings(search.workaround.settings)
    link_speed = _format_link_speed(job)
    speed_text = f"{_format_bandwidth(search.passing_test.bytes_per_s)}" + (
        f", where the link offers {link_speed}" if link_speed else ""
    )
    manual_reason = search.workaround.manual_reason
    if manual_reason or job.spec.observe_only:
        yield report_problem(
            f"{failure}. With {settings_text} it gives correct values at {speed_text}, "
            f"but that is not applied: {manual_reason or '--observe-only changes nothing'}",
            fix=f"export {settings_text}",
            certain=certain and bool(manual_reason),
            evidence=evidence,
        )
    else:
        action_text = "`launchpad run` sets" if job.thorough else "This run uses"
        yield report_problem(
            f"{failure}. With {settings_text} it gives correct values at {speed_text}. "
            f"{action_text} that",
            fix=f"outside launchpad, export {settings_text}; "
            "after a repair, `launchpad doctor` tests again",
            evidence=evidence,
        )


def _collect_evidence(host: HostFacts, job: JobRequirements) -> Iterator[str]:
    yield f"topology: {_describe_topology(job)}"
    driver = host.driver.version if host.driver else ""
    geforce_gpus = (gpu for gpu in job.gpus if "GeForce RTX" in gpu.name and not gpu.nvlink_peers)
    if (gpu := next(geforce_gpus, None)) and parse_version(driver) < _MIN_GEFORCE_DRIVER:
        fault = "wrongly offers it" if gpu.p2p_peers else "is old enough to have such faults"
        yield (
            f"{gpu.name} has no peer-to-peer over PCIe, and driver {driver} {fault}: "
            f"update to {_MIN_GEFORCE_DRIVER[0]} or newer"
        )
    yield from _describe_acs_and_iommu(host, job)
    shm, required_bytes = host.system.shm, estimate_shm_bytes(host, job)
    if shm and shm.total_bytes and shm.free_bytes < required_bytes:
        free_text = format_size(shm.free_bytes)
        yield f"/dev/shm has only {free_text} free: {get_shm_fix(host, required_bytes)}"


def _describe_acs_and_iommu(host: HostFacts, job: JobRequirements) -> Iterator[str]:
    routes = [gpu.route for gpu in job.gpus]
    if host.system.virtual_machine:
        yield "this is a virtual machine: ACS must stay on, so peer-to-peer depends on its host"
        return
    if bridges := sorted({bridge for route in routes for bridge in route.acs_bridges or ()}):
        yield (
            f"ACS sends peer traffic through the CPU at {', '.join(bridges)}: turn it off in the "
            f"BIOS, or for each until a reboot: sudo setpci -s {bridges[0]} ECAP_ACS+0x6.w=0000"
        )
    elif any(route.acs_bridges is None for route in routes):
        yield "only root can see whether ACS is on: sudo lspci -vvv | grep ACSCtl (SrcValid+ is on)"
    if any(route.iommu_translates for route in routes):
        yield (
            "the IOMMU translates these GPUs' addresses: boot with iommu=pt, "
            "or turn off VT-d or AMD-Vi in the BIOS"
        )


def _is_nvlink_connected(job: JobRequirements) -> bool:
    """Whether every GPU of the job can reach every other through NVLink alone."""
    peers = {gpu.index: gpu.nvlink_peers for gpu in job.gpus}
    reached = {job.gpus[0].index}
    for _ in peers:
        reached |= {peer for index in reached for peer in peers[index] if peer in peers}
    return len(reached) == len(peers)


def _describe_topology(job: JobRequirements) -> str:
    if _is_nvlink_connected(job):
        return "NVLink joins all the GPUs"
    paths = [gpu.route.hops for gpu in job.gpus]
    if not all(paths):
        route_text = "PCIe"
    elif len({path[:2] for path in paths}) == 1:
        route_text = "a PCIe switch"
    else:
        route_text = "the CPU's PCIe host bridge" + (
            "s" if len({path[0] for path in paths}) > 1 else ""
        )
    if job.has_nvlink:
        return f"NVLink joins some of the GPUs; the others are connected through {route_text}"
    return f"no NVLink; the GPUs are connected through {route_text}"


def _format_link_speed(job: JobRequirements) -> str:
    """Format the nominal speed, because a faulty link cannot be measured."""
    if _is_nvlink_connected(job):
        min_mb_per_s = min(gpu.nvlink_mb_per_s for gpu in job.gpus)
        return f"up to {_format_bandwidth(min_mb_per_s * 1e6)}" if min_mb_per_s else ""
    link_gb_per_s = min(
        _PCIE_LANE_GB_PER_S.get(gpu.pcie_generation, 0) * gpu.pcie_width for gpu in job.gpus
    )
    return (
        f"up to {_format_bandwidth(link_gb_per_s * 1e9)}"
        if link_gb_per_s and not job.has_nvlink
        else ""
    )


def _format_bandwidth(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:.1f} GB/s"
