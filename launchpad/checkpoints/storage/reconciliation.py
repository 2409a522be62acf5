"""Adds the checkpoints that are on disk but not in a reloaded journal, whose tail may be lost.

The newest recorded checkpoint serves as a template. A later one has the same files with other
counters in their names, and every one of those files is complete and newer than the template.
"""

import contextlib
import glob
import itertools
import os
import re
from dataclasses import dataclass, replace

from launchpad.checkpoints.formats import directory_scan, layouts
from launchpad.checkpoints.formats.file_validation import CorruptCheckpointError, read_state_summary
from launchpad.checkpoints.history.save_group import Checkpoint, FileWrite, SaveGroup
from launchpad.checkpoints.history.save_group_codec import encode_save_group
from launchpad.checkpoints.storage import discovery
from launchpad.checkpoints.storage.recovery import CheckpointRecovery, validate_checkpoint
from launchpad.checkpoints.storage.save_journal import SaveJournal
from launchpad.probe.checkpointing import names

_NUMBER = re.compile(f"({names.NUMBER_PATTERN})")
_COUNTER_LABEL = re.compile(r"(?i)(step|epoch|iter|iteration|ckpt|checkpoint)s?[-_=]?$")
_RANK_LABEL = re.compile(r"(?i)(rank|shard|rng_state|states?)[-_=]?$|__$")
_MAX_ADOPTED = 2  # the newest, and one fallback
_MAX_COMPARED_NAMES = 64
# File mtimes come from a coarser clock than the journal's, or from a file server's.
_CLOCK_TOLERANCE_S = 0.05
_END_TOLERANCE_S = 2.0


@dataclass(frozen=True)
class _Candidate:
    template: Checkpoint
    path: str
    modified_at: float


def adopt_unrecorded_checkpoints(journal: SaveJournal) -> None:
    """Files written after the run's recorded end belong to another run, and are ignored."""
    newest = journal.history.get_newest_checkpoint()
    if newest is None:
        _adopt_announced_directory(journal)
        return
    if newest.save_group.is_discovered:
        return  # --checkpoint-dir is scanned before each attempt
    candidates = [
        candidate
        for template in journal.history.get_checkpoints(newest.save_group)
        for candidate in _list_candidates(journal, template)
        if candidate.modified_at <= journal.run_ended_at + _END_TOLERANCE_S
    ]
    save_groups: list[SaveGroup] = []
    corrupt: dict[str, str] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.modified_at, reverse=True):
        try:
            save_group = _build_save_group(candidate)
        except CorruptCheckpointError as error:
            is_recorded = candidate.path in journal.history.last_group_by_path
            if not (save_groups or is_recorded):
                corrupt[candidate.path] = str(error)
            continue
        if _is_unrecorded(journal, save_group, newest.save_group):
            save_groups.append(save_group)
        if len(save_groups) == _MAX_ADOPTED:
            break
    for save_group in reversed(save_groups):
        journal.write("adopted", round=encode_save_group(save_group))
    # The script may load the highest-numbered checkpoint by itself.
    for path, reason in corrupt.items():
        directory = os.path.dirname(path)
        is_per_step = directory_scan.is_numbered(directory) and not names.is_within(
            newest.path, directory
        )
        CheckpointRecovery(journal).quarantine_path(directory if is_per_step else path, reason)
    if save_groups:
        _report_adoption(journal)


def _adopt_announced_directory(journal: SaveJournal) -> None:
    """Without a template, scan the directory of the event log's last checkpoint."""
    path = journal.last_announced_path
    writes = (
        write
        for save_group in journal.history.save_groups
        for write in save_group.writes
        if write.files
    )
    if path is None or any(names.is_within(write.path, path) for write in writes):
        return
    with contextlib.suppress(CorruptCheckpointError, OSError):
        discovery.discover_new_checkpoints(
            journal, os.path.dirname(path), journal.run_started_at, 0
        )
        _report_adoption(journal)


def _report_adoption(journal: SaveJournal) -> None:
    if checkpoint := journal.history.get_newest_checkpoint():
        journal.log(
            f"the save journal is incomplete; found {journal.format_checkpoint(checkpoint)} on disk"
        )


def _list_candidates(journal: SaveJournal, template: Checkpoint) -> list[_Candidate]:
    tokens = _NUMBER.split(template.main_write.path)  # the numbers are at the odd indexes
    counters = _find_counter_indexes(journal, template, tokens)
    pattern = "".join("*" if i in counters else glob.escape(text) for i, text in enumerate(tokens))
    not_before = _get_start_time(template)
    candidates = []
    for path in glob.glob(pattern, include_hidden=True):
        if names.get_path_pattern(path) == template.main_write.family and not os.path.islink(path):
            with contextlib.suppress(OSError, ValueError):
                modified_at = max(map(os.path.getmtime, names.list_files(path)))
                if modified_at >= not_before:
                    candidates.append(_Candidate(template, path, modified_at))
    return candidates


def _find_counter_indexes(
    journal: SaveJournal, template: Checkpoint, tokens: list[str]
) -> set[int]:
    """Return the indexes of the counters in `tokens`.

    Other numbers, such as a seed or a fold, distinguish this series from others in the directory.
    """
    series = journal.history.iterate_newest_first(template.save_group.series)
    recorded = [
        _NUMBER.split(checkpoint.main_write.path)
        for checkpoint in itertools.islice(series, _MAX_COMPARED_NAMES)
        if (checkpoint.main_write.family, checkpoint.main_write.rank)
        == (template.main_write.family, template.main_write.rank)
    ]
    indexes = range(1, len(tokens), 2)
    counters = {i for i in indexes if any(other[i] != tokens[i] for other in recorded)}
    separator_counts = {i: "".join(tokens[i:]).count(os.sep) for i in indexes}
    in_name = [i for i in indexes if not separator_counts[i]]
    in_name = [i for i in in_name if not _RANK_LABEL.search(tokens[i - 1])]
    in_directory = [i for i in indexes if separator_counts[i] == 1]
    counters |= {i for i in in_name + in_directory if _COUNTER_LABEL.search(tokens[i - 1])}
    counters |= {i for i in in_name if "." in tokens[i] and counters}  # a metric
    if not counters and len(recorded) == 1 and template.main_write.previous_state is None:
        values = (*template.save_group.position[1:], template.save_group.step)
        counters = {i for i in in_name + in_directory if float(tokens[i]) in values}
        counters = counters or {i for i in in_name[-1:] if not tokens[i - 1][-1].isalpha()}
    return counters


def _get_start_time(template: Checkpoint) -> float:
    """A rank writes a new file without waiting, so the journal may record the save much later."""
    times = [write.started_at for write in template.writes]
    with contextlib.suppress(OSError):
        times += [os.path.getmtime(write.path) for write in template.writes if write.form == "file"]
    return min(times) - _CLOCK_TOLERANCE_S


def _build_save_group(candidate: _Candidate) -> SaveGroup:
    """Raise CorruptCheckpointError unless each of the template's files has an equivalent."""
    template = candidate.template
    writes = [_build_write(candidate, write) for write in template.writes]
    steps = {
        read_state_summary(write.path)[1] for write in writes if "progress" in write.contents
    } - {None}
    if len(steps) > 1:
        raise CorruptCheckpointError("has files from different steps")
    step = steps.pop() if steps else None
    if os.path.isdir(candidate.path) and layouts.detect_layout(candidate.path):
        _, step = directory_scan.validate_candidate(
            directory_scan.Candidate((candidate.path,), 0), None, len(writes)
        )
    _check_write_order(template, writes)
    for write in writes:
        write.position = (template.save_group.position[0], None, step)
    save_group = SaveGroup(
        -1, template.save_group.attempt, template.save_group.trained_count, writes, is_final=True
    )
    save_group.series = template.save_group.series
    save_group.position = writes[0].position
    save_group.step = step
    validate_checkpoint(replace(template, save_group=save_group, writes=tuple(writes)))
    return save_group


def _build_write(candidate: _Candidate, write: FileWrite) -> FileWrite:
    files = {}
    for file, recorded_fingerprint in (write.files or {}).items():
        path = _substitute_counters(candidate, file)
        fingerprint = names.get_fingerprint(path)
        if fingerprint is None or os.path.getmtime(path) < _get_start_time(candidate.template):
            raise CorruptCheckpointError(f"lacks {os.path.basename(path)}")
        if (path, fingerprint) == (file, recorded_fingerprint) and write.contents - {"extra"}:
            raise CorruptCheckpointError(f"lacks a newer {os.path.basename(path)}")
        files[path] = fingerprint
    path = _substitute_counters(candidate, write.path)
    modified_time = candidate.modified_at
    return replace(
        write,
        path=path,
        files=files,
        previous_state=None,
        started_at=modified_time,
        ended_at=modified_time,
    )


def _substitute_counters(candidate: _Candidate, path: str) -> str:
    """Return the candidate's equivalent of `path`, which is a file of the template."""
    template_path, candidate_path = candidate.template.main_write.path, candidate.path
    if names.is_within(path, template_path):
        return candidate_path + path[len(template_path) :]
    pairs = zip(_NUMBER.findall(template_path), _NUMBER.findall(candidate_path), strict=True)
    numbers = {before: after for before, after in pairs if before != after}
    prefix = os.path.commonpath(
        [os.path.dirname(name) for name in (template_path, candidate_path, path)]
    )
    tokens = _NUMBER.split(path[len(prefix) :])
    for i in range(1, len(tokens), 2):
        if not _RANK_LABEL.search(tokens[i - 1]):
            tokens[i] = numbers.get(tokens[i], tokens[i])
    return prefix + "".join(tokens)


def _check_write_order(template: Checkpoint, writes: list[FileWrite]) -> None:
    """An interrupted save over the same names leaves a rank's first file newer than its last."""
    modified_at: dict[int, float] = {}
    pairs = sorted(zip(template.writes, writes, strict=True), key=lambda pair: pair[0].started_at)
    for _, write in pairs:
        if write.files and sum(other.path == write.path for other in writes) == 1:
            modified_time = max(map(os.path.getmtime, write.files))
            if modified_time < modified_at.get(write.rank, 0):
                raise CorruptCheckpointError("has files from different saves")
            modified_at[write.rank] = modified_time


def _is_unrecorded(journal: SaveJournal, save_group: SaveGroup, newest: SaveGroup) -> bool:
    if (
        save_group.step is not None
        and newest.position[2] is not None
        and save_group.step < newest.position[2]
    ):
        return False
    files = (pair for write in save_group.writes for pair in (write.files or {}).items())
    return not all(pair in journal.history.group_by_file_version for pair in files)
