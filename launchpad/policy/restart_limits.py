"""The restart rule of each cause, the restart budget, and the back-off between attempts."""

from collections.abc import Sequence

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.policy.actions import Change, Finish, Restart
from launchpad.policy.failure import Failure

MAX_TIME_LIMITS_WITHOUT_PROGRESS = 3
MAX_INTERRUPTIONS_WITHOUT_PROGRESS = 10
MIN_DELAY_S = 0.5
MAX_DELAY_S = 30.0
_CHANGES: dict[str, tuple[Change, str]] = {
    "new-port": ("new-port", "on a new port"),
    "older-checkpoint": ("older-checkpoint", "from an older checkpoint"),
    "probe-comms": ("probe-comms", "after testing which communication settings work"),
}


def check_restart_limits(
    failures: Sequence[Failure], max_restarts: int, catalogue: Catalogue
) -> Restart | Finish:
    """`failures` has every failed attempt of the run, and ends with the one to decide on."""
    last = failures[-1]
    rule = catalogue[last.cause].restart
    recent_failures = _get_failures_since_progress(failures)
    delay_s = _compute_backoff(len(recent_failures))
    change, detail = _CHANGES.get(rule, (None, ""))

    if rule == "free":
        return _check_uncounted_restart_limit(recent_failures, catalogue) or Restart(
            f"{last.cause} is not the job's fault, so this restart is not counted",
            delay_s,
            is_counted=False,
        )
    if last.is_suspected_hang:
        reason = "the hang is only suspected, so this restart is not counted"
        return Restart(
            f"{reason}; restarting {detail}" if detail else reason, delay_s, False, change
        )
    if rule == "stop" and not last.is_suspected:
        return Finish(f"{last.cause} would happen again until it is fixed")
    if last.cause == "user-error" and not any(f.has_trained or f.has_progressed for f in failures):
        return Finish("the script failed before its first training step, and would fail again")

    counted = [failure for failure in recent_failures if _is_counted(failure, catalogue)]
    repeat_count = sum(_is_repeat(failure, last, rule) for failure in counted[:-1])
    if last.cause == "non-finite-loss" and repeat_count == 1 and last.resumed_from:
        change, detail = _CHANGES["older-checkpoint"]
    elif repeat_count:
        signature = f" {last.signature}" if last.signature else ""
        return Finish(f"{last.cause} happened again{signature}, with no new checkpoint in between")
    if max_restarts == 0:
        return Finish("--max-restarts is 0")
    if len(counted) > max_restarts:
        used = "the one restart" if max_restarts == 1 else f"all {max_restarts} restarts"
        return Finish(f"{used} allowed by --max-restarts gained no new checkpoint")

    excludes_node = rule == "other-node"
    detail = "excluding that node where possible" if excludes_node else detail
    budget = f"restart {len(counted)} of {max_restarts} allowed without a new checkpoint"
    reason = f"{budget}, {detail}" if detail else budget
    return Restart(reason, delay_s, change=change, excludes_node=excludes_node)


def _get_failures_since_progress(failures: Sequence[Failure]) -> Sequence[Failure]:
    """An attempt's progress precedes its failure, so that failure is the first one returned."""
    indexes = (index for index, failure in enumerate(failures) if failure.has_progressed)
    return failures[max(indexes, default=0) :]


def _check_uncounted_restart_limit(
    recent_failures: Sequence[Failure], catalogue: Catalogue
) -> Finish | None:
    """Uncounted restarts that make no progress still use the cluster's time."""
    causes = [
        failure.cause
        for failure in recent_failures
        if not failure.has_progressed and catalogue[failure.cause].restart == "free"
    ]
    if causes.count("time-limit") >= MAX_TIME_LIMITS_WITHOUT_PROGRESS:
        return Finish(
            f"the job reached its time limit {MAX_TIME_LIMITS_WITHOUT_PROGRESS} times without a "
            "new checkpoint; ask for more time, or save more often"
        )
    if len(causes) > MAX_INTERRUPTIONS_WITHOUT_PROGRESS:
        return Finish(
            f"the job lost its nodes {len(causes)} times without a new checkpoint; "
            "save more often, or run it where it is not interrupted"
        )
    return None


def _is_counted(failure: Failure, catalogue: Catalogue) -> bool:
    return catalogue[failure.cause].restart != "free" and not failure.is_suspected_hang


def _is_repeat(earlier: Failure, last: Failure, rule: str) -> bool:
    if earlier.cause != last.cause:
        return False
    if rule == "older-checkpoint":  # one line of the script loads every checkpoint
        return earlier.resumed_from == last.resumed_from
    return last.signature is not None and earlier.signature == last.signature


def _compute_backoff(failure_count: int) -> float:
    if failure_count < 2:
        return 0.0
    return min(MIN_DELAY_S * 2.0 ** min(failure_count - 2, 16), MAX_DELAY_S)
