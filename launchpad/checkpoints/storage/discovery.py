"""Adds the checkpoints in --checkpoint-dir that no probe reported to the save history."""

import os

from launchpad.checkpoints.formats import directory_scan, layouts
from launchpad.checkpoints.formats.file_validation import CorruptCheckpointError, UnknownFormatError
from launchpad.checkpoints.storage.recovery import CheckpointRecovery
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.errors import LaunchpadError
from launchpad.probe.checkpointing import names

# With `has_optimizer` and the step.
_ValidCandidate = tuple[directory_scan.Candidate, bool, int | None]
_MAX_DISCOVERED_CHECKPOINTS = 2  # the newest, and one fallback
_MAX_SKIPPED_WEIGHTS_FILES = 8


def discover_checkpoints(
    journal: SaveJournal, directory: str, recovery: CheckpointRecovery
) -> None:
    """Scan between attempts. Quarantine corrupt checkpoints that the script would load first."""
    candidates = directory_scan.list_candidates(directory) if os.path.isdir(directory) else []
    parents = sorted({os.path.dirname(candidate.paths[0]) for candidate in candidates})
    if len(parents) > 1 and journal.history.get_newest_checkpoint() is None:
        raise LaunchpadError(
            f"{journal.format_path(directory)} has checkpoints in {len(parents)} directories, "
            "such as "
            f"{journal.format_path(parents[0])} and {journal.format_path(parents[1])}",
            fix="set --checkpoint-dir to one of them, or omit it to start from the beginning",
        )
    valid, corrupt = _validate_candidates(candidates, journal.history.rank_count)
    for candidate, error in corrupt:
        for path in candidate.paths:
            if valid or not isinstance(error, UnknownFormatError):
                recovery.quarantine_path(path, str(error))
    _record_discovered(journal, valid, progress_until=0)


def discover_new_checkpoints(
    journal: SaveJournal, directory: str, start_time: float, progress_until: float
) -> None:
    """Scan during an attempt that began at `start_time`."""
    candidates = directory_scan.list_candidates(directory)
    recorded_paths = journal.history.last_group_by_path
    new_candidates = [
        candidate
        for candidate in candidates
        if candidate.written_at >= start_time and candidate.path not in recorded_paths
    ]
    _record_discovered(
        journal, _validate_candidates(new_candidates, journal.history.rank_count)[0], progress_until
    )


def _validate_candidates(
    candidates: list[directory_scan.Candidate], rank_count: int
) -> tuple[list[_ValidCandidate], list[tuple[directory_scan.Candidate, CorruptCheckpointError]]]:
    """Return the newest valid candidates, and the corrupt ones that are newer than them."""
    valid: list[_ValidCandidate] = []
    corrupt = []
    for candidate, older in zip(candidates, [*candidates[1:], None], strict=False):
        try:
            valid.append(
                (candidate, *directory_scan.validate_candidate(candidate, older, rank_count))
            )
        except CorruptCheckpointError as error:
            corrupt += [] if valid else [(candidate, error)]
        except OSError:
            continue  # removed since it was listed
        with_optimizer = [item for item in valid if item[1]]
        if (
            len(with_optimizer) >= _MAX_DISCOVERED_CHECKPOINTS
            or len(valid) >= _MAX_SKIPPED_WEIGHTS_FILES
        ):
            break
    return ([item for item in valid if item[1]] or valid)[:_MAX_DISCOVERED_CHECKPOINTS], corrupt


def _record_discovered(
    journal: SaveJournal, valid: list[_ValidCandidate], progress_until: float
) -> None:
    entries = []
    for candidate, has_optimizer, step in valid:
        files = [file for path in candidate.paths for file in names.list_files(path)]
        fingerprints = {
            file: fingerprint for file in files if (fingerprint := names.get_fingerprint(file))
        }
        if all(
            version in journal.history.group_by_file_version for version in fingerprints.items()
        ):
            break
        entries.append(
            {
                "path": candidate.path,
                "framework": _detect_framework(candidate.paths[0]),
                "files": fingerprints,
                "step": step,
                "is_full": has_optimizer,
                "counts": candidate.written_at < progress_until,
            }
        )
    for entry in reversed(entries):
        journal.write("found", **entry)


def _detect_framework(path: str) -> str:
    if os.path.isdir(path):
        return layouts.detect_layout(path) or ""
    if os.path.exists(os.path.join(os.path.dirname(path), "last_checkpoint")):
        return "mmengine"
    return "lightning" if path.endswith(".ckpt") else ""
