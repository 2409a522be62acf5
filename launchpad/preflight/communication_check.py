"""Runs the communication test: the cache lookup, the all-reduce tests and the workaround search."""

from collections.abc import Callable, Mapping

from launchpad.preflight import communication_cache
from launchpad.preflight.all_reduce_runner import AllReduceTest, run_all_reduce_test
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.job_requirements import JobRequirements
from launchpad.preflight.workarounds import WorkaroundSearch, list_workarounds, search_workarounds


def run_communication_test(
    host: HostFacts,
    job: JobRequirements,
    env: Mapping[str, str],
    active_workaround: Mapping[str, str],
    log: Callable[[str], None],
) -> WorkaroundSearch:
    """The search adds to `active_workaround`, the settings that the job already runs with."""
    workarounds = list_workarounds(host, job, active_workaround)
    entry_path = communication_cache.get_entry_path(host, job, env)
    if not (job.thorough or active_workaround) and (
        cached_search := communication_cache.load_entry(entry_path, workarounds)
    ):
        return cached_search

    def run_test(settings: Mapping[str, str], extended_timeout: bool) -> AllReduceTest:
        return run_all_reduce_test(
            host.python.path,
            {**env, **active_workaround, **settings},
            len(job.gpus),
            extended_timeout,
        )

    search = search_workarounds(run_test, workarounds, job.has_nvlink, log)
    if not active_workaround:
        communication_cache.store_entry(entry_path, search)
    return search
