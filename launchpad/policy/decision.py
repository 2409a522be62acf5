"""Decides whether to restart, requeue or finish after a failed attempt."""

from dataclasses import dataclass, replace

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.policy.actions import Action, Finish, Requeue, Restart
from launchpad.policy.restart_limits import check_restart_limits
from launchpad.policy.run_state import RunState
from launchpad.units import format_ranks


@dataclass(frozen=True)
class RestartPolicy:
    catalogue: Catalogue
    max_restarts: int
    is_observe_only: bool = False
    requeues_whole_job: bool = False  # the scheduler cannot replace a single node


def decide_next_action(state: RunState, policy: RestartPolicy) -> Action:
    """`state.attempt` must have a failure."""
    assert state.attempt is not None and state.attempt.failure is not None
    failure, network_test = state.attempt.failure, state.attempt.network_test
    if policy.is_observe_only:
        return Finish("--observe-only never restarts")
    if failure.unkillable_ranks:
        return Finish(
            f"{format_ranks(failure.unkillable_ranks)} outlived SIGKILL, and may hold a GPU or "
            "write to a checkpoint; the host may need a reboot"
        )
    if failure.next_resume_method:
        return Restart(failure.next_resume_method, is_counted=False, change="resume-method")
    excluded_hosts = network_test.bad_hosts if network_test else ()
    if network_test and network_test.confirmed_error:
        # On other hosts the same cause need not recur, so only the restart budget applies.
        failures = (*state.failures, replace(failure, cause="unknown", is_suspected=False))
        limit = check_restart_limits(failures, policy.max_restarts, policy.catalogue)
        if policy.requeues_whole_job and excluded_hosts and isinstance(limit, Restart):
            return Requeue(network_test.confirmed_error, excluded_hosts)
        return Finish(network_test.confirmed_error)
    failures = (*state.failures, failure)
    action = check_restart_limits(failures, policy.max_restarts, policy.catalogue)
    if isinstance(action, Finish):
        return action
    if failure.rerun_blocker:
        return Finish(failure.rerun_blocker)
    if action.excludes_node and failure.host:
        excluded_hosts = (failure.host,)
    is_interrupted = failure.has_lost_nodes or policy.catalogue[failure.cause].restart == "free"
    if policy.requeues_whole_job and (is_interrupted or excluded_hosts):
        return Requeue(action.reason, excluded_hosts)
    return action
