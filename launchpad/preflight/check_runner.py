"""Collects the host's facts, runs the selected checks, and tests communication if applicable."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
lazy import difflib

from launchpad.errors import LaunchpadError
from launchpad.preflight.check_result import CheckMessages, CheckResult, report_skip
from launchpad.preflight.checks import gpus, infiniband, network, p2p, program, resources
from launchpad.preflight.facts.host import HostFacts, collect_host_facts
from launchpad.preflight.facts.python import count_devices
from launchpad.preflight.job_requirements import JobRequirements, compute_requirements
from launchpad.preflight.workarounds import WorkaroundSearch
from launchpad.spec.job import JobSpec
lazy from launchpad.preflight.communication_check import run_communication_test

Log = Callable[[str], None]

PASSIVE_CHECKS: dict[str, Callable[[HostFacts, JobRequirements], CheckMessages]] = {
    "python": program.check_python,
    "script": program.check_script,
    "gpus": gpus.check_gpus,
    "gpu-build": gpus.check_gpu_build,
    "gpu-memory": gpus.check_gpu_memory,
    "gpu-health": gpus.check_gpu_health,
    "gpu-xid": gpus.check_gpu_xid,
    "infiniband": infiniband.check_infiniband,
    "network-interface": network.check_network_interface,
    "nccl-settings": network.check_nccl_settings,
    "shm": resources.check_shm,
    "host-ram": resources.check_host_ram,
    "open-files": resources.check_open_files,
    "cpus": resources.check_cpus,
    "disk": resources.check_disk,
    "stacks": program.check_stacks,
}
CHECK_IDS = (*PASSIVE_CHECKS, "p2p")


class CheckReport(NamedTuple):
    job: JobRequirements
    results: list[CheckResult]
    workaround_env: dict[str, str]
    """The settings that passed the communication test and that launchpad may apply."""
    host: HostFacts


def run_checks(
    spec: JobSpec,
    python: str,
    env: Mapping[str, str],
    previous_peak_bytes: int | None,
    log: Log,
    *,
    thorough: bool = False,
    active_workaround: Mapping[str, str] | None = None,
    root: Path = Path("/"),
) -> CheckReport:
    """Run every check that `spec.skip_checks` does not exclude.

    `thorough` also tests py-spy, checks InfiniBand for a single-node job, and ignores a cached
    communication test.
    """
    check_ids = select_checks(spec.skip_checks)
    host = collect_host_facts(spec, python, env, check_ids, thorough=thorough, root=root)
    job = compute_requirements(
        spec, host, previous_peak_bytes, thorough, lambda: count_devices(python, env)
    )
    results = run_passive_checks(host, job, check_ids)
    if "p2p" not in check_ids:
        return CheckReport(job, [*results, _make_skipped_result("p2p")], {}, host)
    search: WorkaroundSearch | str | None = p2p.get_skip_reason(host, job)
    if search is None and any(result.status == "fail" for result in results):
        search = "not tried, since another check failed"
    if search is None:
        search = run_communication_test(host, job, env, active_workaround or {}, log)
    results.append(CheckResult.from_messages("p2p", p2p.check_p2p(host, job, search)))
    workaround = None if isinstance(search, str) or spec.observe_only else search.workaround
    workaround_env = (
        dict(workaround.settings) if workaround and not workaround.manual_reason else {}
    )
    return CheckReport(job, results, workaround_env, host)


def run_passive_checks(
    host: HostFacts, job: JobRequirements, check_ids: Iterable[str] = CHECK_IDS
) -> list[CheckResult]:
    return [
        CheckResult.from_messages(name, check(host, job))
        if name in check_ids
        else _make_skipped_result(name)
        for name, check in PASSIVE_CHECKS.items()
    ]


def select_checks(skipped_ids: Iterable[str]) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in skipped_ids]
    for name in names:
        if name != "all" and name not in CHECK_IDS:
            close_matches = difflib.get_close_matches(
                name[:100], [*CHECK_IDS, "all"], 1, cutoff=0.5
            )
            raise LaunchpadError(
                f"--skip-checks: there is no check {name!r:.100}",
                fix=(f"did you mean {close_matches[0]}? " if close_matches else "")
                + f"Give all, or any of: {', '.join(CHECK_IDS)}",
            )
    return [] if "all" in names else [name for name in CHECK_IDS if name not in names]


def _make_skipped_result(check_id: str) -> CheckResult:
    return CheckResult.from_messages(check_id, [report_skip("excluded by --skip-checks")])
