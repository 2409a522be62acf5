"""NCCL settings that work around a failing all-reduce, and the search for the cheapest one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from launchpad.preflight.all_reduce_runner import AllReduceResult, AllReduceTest
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.job_requirements import JobRequirements
from launchpad.preflight.nccl_settings import NcclSettings, find_p2p_disabling_variable

NO_CUMEM_HOST = {"NCCL_CUMEM_HOST_ENABLE": "0"}
NVLINK_ONLY = {"NCCL_P2P_LEVEL": "NVL"}
NO_P2P = {"NCCL_P2P_DISABLE": "1"}
NO_SHM = {"NCCL_SHM_DISABLE": "1"}
NO_INFINIBAND = {"NCCL_IB_DISABLE": "1"}

# Cheapest first. Without peer-to-peer, NCCL needs host memory, which may also be faulty.
FALLBACK_SEQUENCE = (
    NO_CUMEM_HOST,
    NVLINK_ONLY,
    NO_P2P,
    NO_P2P | NO_CUMEM_HOST,
    NO_SHM,
    NO_P2P | NO_SHM,
    NO_INFINIBAND,
)


class Workaround(NamedTuple):
    settings: dict[str, str]
    manual_reason: str = ""
    """If not empty: why launchpad does not apply this workaround automatically."""


class WorkaroundSearch(NamedTuple):
    """The result of the communication test. `baseline` is the test without a workaround."""

    baseline: AllReduceTest
    workaround: Workaround | None = None
    passing_test: AllReduceTest | None = None
    """The test that passed after `baseline` failed: with the workaround, or else on a retry."""
    ineffective: tuple[Workaround, ...] = ()
    inconclusive: bool = False
    cached: bool = False


def format_settings(settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def list_workarounds(
    host: HostFacts, job: JobRequirements, active_workaround: Mapping[str, str]
) -> list[Workaround]:
    """Omit settings that would have no effect here, or are already in `active_workaround`."""
    torch, settings = host.python.torch, host.settings
    ineffective_names = set(active_workaround)
    cumem_by_default = not (torch and torch.nccl and torch.nccl < (2, 24))
    if not settings.get_integer("NCCL_CUMEM_HOST_ENABLE", cumem_by_default):
        ineffective_names |= set(NO_CUMEM_HOST)
    if not job.has_nvlink or settings.get("NCCL_P2P_LEVEL") == "NVL":
        ineffective_names |= set(NVLINK_ONLY)
    if find_p2p_disabling_variable(settings) or "NCCL_P2P_DISABLE" in active_workaround:
        ineffective_names |= set(NVLINK_ONLY | NO_P2P)
    if settings.get_integer("NCCL_SHM_DISABLE"):
        ineffective_names |= set(NO_SHM)
    if not host.has_rdma or settings.get_integer("NCCL_IB_DISABLE"):
        ineffective_names |= set(NO_INFINIBAND)
    workarounds: list[Workaround] = []
    for candidate in FALLBACK_SEQUENCE:
        changes = {
            name: value for name, value in candidate.items() if name not in ineffective_names
        }
        if changes and changes not in (workaround.settings for workaround in workarounds):
            workarounds.append(Workaround(changes, _get_manual_reason(changes, settings)))
    return sorted(workarounds, key=lambda workaround: bool(workaround.manual_reason))


def _get_manual_reason(changes: Mapping[str, str], settings: NcclSettings) -> str:
    if changes == NO_INFINIBAND:
        return "it replaces InfiniBand with sockets"
    p2p_settings = NVLINK_ONLY | NO_P2P  # either variable overrides the other
    for name in (*changes, *(p2p_settings if p2p_settings.keys() & changes else ())):
        if settings.get(name):
            return f"it overrides {settings.format_setting(name)}"
    return ""


def search_workarounds(
    run_test: Callable[[Mapping[str, str], bool], AllReduceTest],
    workarounds: Sequence[Workaround],
    has_nvlink: bool,
    log: Callable[[str], None],
) -> WorkaroundSearch:
    """Run the baseline test and, if communication fails, try `workarounds` in order.

    `run_test` takes the settings to add, and whether to use an extended timeout.
    """
    baseline = run_test({}, False)
    if not baseline.is_communication_failure or baseline.is_unkillable:
        return WorkaroundSearch(baseline)
    log(f"a test all-reduce {baseline.outcome.value}; searching for a workaround")
    search = WorkaroundSearch(baseline)
    for workaround in workarounds:
        test = run_test(workaround.settings, False)
        if test.outcome is AllReduceResult.PASSED:
            search = search._replace(workaround=workaround, passing_test=test)
            break
        if test.is_unkillable or not test.is_communication_failure:
            return WorkaroundSearch(
                baseline._replace(is_unkillable=test.is_unkillable), inconclusive=True
            )
        search = search._replace(ineffective=(*search.ineffective, workaround))
    if baseline.outcome is AllReduceResult.WRONG_VALUES:
        return search
    # Retry the baseline: a slow start looks like a hang, and any workaround that starts faster then
    # appears to fix it.
    retry = run_test({}, has_nvlink or not search.workaround)
    return (
        WorkaroundSearch(baseline, passing_test=retry)
        if retry.outcome is AllReduceResult.PASSED
        else search
    )
