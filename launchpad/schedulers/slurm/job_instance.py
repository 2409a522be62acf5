"""Finds the run directories of a user's own batch script again after Slurm requeues the job.

A job instance is one execution of the script, identified by its restart count. A script may call
launchpad several times, so each run writes a claim file that identifies its command.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launchpad.record.lookup import DEFAULT_RUN_DIR, create_run, get_index_directory
from launchpad.record.run_directory import RunDirectory

_CLAIM_DIRECTORY_NAME = ".slurm"


@dataclass(frozen=True)
class JobInstance:
    job_id: str
    restart_count: int
    start_time: int | None


def claim_run_directory(run_dir: Path | None, instance: JobInstance, command: str) -> RunDirectory:
    """Return the first unclaimed run of `command` from an earlier instance, or a new run."""
    for claim_file, claim in _read_claims(run_dir, instance):
        if instance.restart_count == 0 and claim["started"] != instance.start_time:
            claim_file.unlink(missing_ok=True)  # stale: the cluster has reused this job ID
        elif claim["turn"] < instance.restart_count and claim["command"] == command:
            run_directory = RunDirectory(claim_file.parents[2] / claim_file.stem)
            with suppress(OSError):
                if run_directory.path.is_dir():
                    claim_file.with_suffix(
                        f".{instance.restart_count}-{instance.start_time}"
                    ).touch(exist_ok=False)
                    return run_directory
    run_directory = create_run(run_dir)
    claim_file = (
        run_directory.path.parent
        / _CLAIM_DIRECTORY_NAME
        / instance.job_id
        / f"{run_directory.id}.json"
    )
    with suppress(OSError):
        claim_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        claim_file.write_text(
            json.dumps(
                {"command": command, "turn": instance.restart_count, "started": instance.start_time}
            )
        )
    return run_directory


def count_instances_with_new_runs(
    run_dir: Path | None, instance: JobInstance, run_directory: RunDirectory
) -> int:
    """Count the job instances that created a run which `instance` has not resumed.

    Return 0 unless `instance` created `run_directory`.
    """
    restart_counts = {
        claim_file.stem: claim["turn"] for claim_file, claim in _read_claims(run_dir, instance)
    }
    if restart_counts.get(run_directory.id) != instance.restart_count:
        return 0
    resumed_ids = {
        path.stem
        for path in (run_directory.path.parent / _CLAIM_DIRECTORY_NAME / instance.job_id).glob(
            f"*.{instance.restart_count}-{instance.start_time}"
        )
    }
    return len(
        {restart_count for name, restart_count in restart_counts.items() if name not in resumed_ids}
    )


def _read_claims(run_dir: Path | None, instance: JobInstance) -> list[tuple[Path, dict[str, Any]]]:
    claims = []
    for parent in (
        [run_dir] if run_dir else [Path(DEFAULT_RUN_DIR).absolute(), get_index_directory()]
    ):
        for claim_file in sorted((parent / _CLAIM_DIRECTORY_NAME / instance.job_id).glob("*.json")):
            with suppress(OSError, ValueError):
                claims.append((claim_file, json.loads(claim_file.read_bytes())))
    return claims
