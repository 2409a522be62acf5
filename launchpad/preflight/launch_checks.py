"""The supervisor's entry points: checks before a run, and a retest after a communication error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launchpad.errors import PreflightError
from launchpad.preflight.check_result import CheckResult, format_message_lines
from launchpad.preflight.check_runner import PASSIVE_CHECKS, CheckReport, Log, run_checks
from launchpad.preflight.facts.system import read_boot_id
from launchpad.spec.job import JobSpec
from launchpad.units import pluralize
lazy from launchpad.preflight.communication_cache import remove_entries

_ROOT = Path("/")


@dataclass(frozen=True)
class PreflightResult:
    rank_count: int
    uses_gpus: bool
    env: dict[str, str]
    """The workaround that passed the communication test, to add to the ranks' environment."""
    check_records: list[dict[str, Any]]
    report: CheckReport | None = field(default=None, compare=False, repr=False)


def check_before_run(
    spec: JobSpec,
    python: str,
    env: Mapping[str, str],
    previous_peak_bytes: int | None,
    log: Log,
    root: Path = _ROOT,
) -> PreflightResult:
    """Run the checks and log the warnings. Raise PreflightError if the job will definitely fail."""
    report = run_checks(spec, python, env, previous_peak_bytes, log, root=root)
    job, results, workaround_env, _ = report
    if failed_results := [result for result in results if result.status == "fail"]:
        raise _make_preflight_error(failed_results)
    for result in results:
        if result.status == "warn":
            _log_warnings(result, log)
    if any(result.status != "skip" for result in results):
        log(_format_summary(results, len(job.gpus)))
    records = [result.to_json() for result in results]
    return PreflightResult(job.rank_count, job.uses_gpus, workaround_env, records, report)


def retest_communication(
    spec: JobSpec,
    python: str,
    env: Mapping[str, str],
    preflight_result: PreflightResult,
    log: Log,
    root: Path = _ROOT,
) -> dict[str, str]:
    """Repeat the communication test, bypassing the cache.

    Return the settings to add to `preflight_result.env`. `env` may or may not include that.
    """
    if not preflight_result.uses_gpus:
        return {}
    clear_communication_cache(spec, python, env, root)
    user_env = {
        name: value for name, value in env.items() if preflight_result.env.get(name) != value
    }
    p2p_only_spec = spec.model_copy(update={"skip_checks": (*spec.skip_checks, *PASSIVE_CHECKS)})
    try:
        report = run_checks(
            p2p_only_spec,
            python,
            user_env,
            None,
            log,
            active_workaround=preflight_result.env,
            root=root,
        )
    except PreflightError as error:  # the GPUs are gone, which the next attempt will report
        log(str(error))
        return {}
    result = report.results[-1]
    if result.status in ("warn", "fail"):
        _log_warnings(result, log)
    else:
        log(f"p2p: {result.text}" if result.status == "ok" else f"p2p not tested: {result.text}")
    return report.workaround_env


def clear_communication_cache(
    spec: JobSpec, python: str, env: Mapping[str, str], root: Path = _ROOT
) -> None:
    """Make the next launch on this host repeat the test, for any GPUs and settings."""
    remove_entries(read_boot_id(root), env)


def _log_warnings(result: CheckResult, log: Log) -> None:
    for message in result.messages:
        log(
            f"warning ({result.id}): " + "\n  ".join(format_message_lines(message))
            if message.fix
            else message.text
        )


def _format_summary(results: list[CheckResult], gpu_count: int) -> str:
    statuses = {result.id: result.status for result in results}
    details = [
        result.text
        for result in results
        if result.status == "ok" and result.id in ("python", "gpus", "p2p")
    ]
    if gpu_count > 1 and statuses["p2p"] == "skip":
        details.append(f"p2p not tested: {results[-1].text}")
    summary = pluralize(list(statuses.values()).count("ok"), "check") + " passed"
    return f"{summary}: {'; '.join(details)}" if details else summary


def _make_preflight_error(failed_results: list[CheckResult]) -> PreflightError:
    messages = [
        message
        for result in failed_results
        for message in result.messages
        if message.status == "fail"
    ]
    check_ids = [result.id for result in failed_results]
    unskippable_ids = {"python", "script"}.intersection(check_ids)
    skip_hint = (
        "" if unskippable_ids else f"\n  to start anyway: --skip-checks {','.join(check_ids)}"
    )
    return PreflightError(
        "\n  ".join(line for message in messages for line in (message.text, *message.evidence)),
        fix="\n  and: ".join(message.fix for message in messages) + skip_hint,
    )
