"""Formats a stall analysis as a summary, as per-rank statuses and as merged stacks."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from launchpad.probe.frames import format_location, is_probe_file, is_user_file
from launchpad.units import format_ranks
from launchpad.watchdog.observations import Stack
from launchpad.watchdog.rank_activity import RankActivity
from launchpad.watchdog.stall_analysis import StallAnalysis

_MAX_CLAUSES = 6
_MAX_MERGED_STACKS = 64
_ROLES = {"rank": "", "thread": "a thread of ", "child": "a child of "}
_PLURALS = {"waits": "wait", "is": "are", "has": "have", "its": "their"}


def describe_stall(analysis: StallAnalysis) -> str:
    """`ranks 0-2 wait in all_reduce #1042 at train.py:88; rank 3 has not entered it, and ...`"""
    ranks_by_predicate: dict[str, list[int]] = defaultdict(list)
    for rank, activity in analysis.activities.items():
        ranks_by_predicate[_format_predicate(activity, rank, analysis)].append(rank)
    suspects = set(analysis.suspects)

    def get_sort_key(clause: tuple[str, list[int]]) -> tuple[bool, int, int]:
        return clause[1][0] in suspects, -len(clause[1]), clause[1][0]

    clauses = sorted(ranks_by_predicate.items(), key=get_sort_key)
    half = _MAX_CLAUSES // 2
    hidden = clauses[half:-half]
    shown = clauses[:half] + clauses[-half:] if hidden else clauses
    parts = [
        f"{format_ranks(ranks)} {_inflect_predicate(text, len(ranks))}" for text, ranks in shown
    ]
    if hidden:
        parts.append(f"{sum(len(ranks) for _, ranks in hidden)} more are elsewhere")
    return "; ".join(parts)


def get_rank_statuses(analysis: StallAnalysis) -> dict[int, dict[str, Any]]:
    """Return each rank's inspected function and location, and the operation that it waits in."""
    statuses: dict[int, dict[str, Any]] = {}
    for rank, activity in analysis.activities.items():
        statuses[rank] = {"idle": activity.is_idle}
        if frame := activity.user_frame:
            statuses[rank] |= {"where": frame.function}
            statuses[rank] |= {"place": format_location(frame.file, frame.line, analysis.cwd)}
        if rank in analysis.waiters:
            statuses[rank] |= {"waits_in": format_operation(activity)}
    return statuses


def format_stack_notes(analysis: StallAnalysis) -> list[str]:
    notes: dict[str, list[int]] = defaultdict(list)
    for rank, activity in analysis.activities.items():
        if activity.inspection.stack_note:
            notes[activity.inspection.stack_note].append(rank)
    return [f"{format_ranks(ranks)}: {note}" for note, ranks in notes.items()]


def _inflect_predicate(predicate: str, rank_count: int) -> str:
    """Inflect for `rank_count` the words that are marked with a NUL, which no name contains."""
    for singular, plural in _PLURALS.items():
        predicate = predicate.replace(f"\0{singular}", singular if rank_count == 1 else plural)
    return predicate


def _format_predicate(activity: RankActivity, rank: int, analysis: StallAnalysis) -> str:
    inspection, frame = (
        activity.inspection,
        activity.user_frame or next(iter(activity.inspection.stack), None),
    )
    location_text = f" at {format_location(frame.file, frame.line, analysis.cwd)}" if frame else ""
    function_text = (
        f" in {frame.function}{location_text}"
        if frame and frame.function != "<module>"
        else location_text
    )
    if inspection.state == "exited":
        return "\0has exited"
    if activity.call == "debugger":
        return f"\0is in a debugger{location_text}"
    if rank in analysis.waiters:
        return f"\0waits in {format_operation(activity)}{location_text}"
    if inspection.state == "stopped":
        state_text = f"\0is stopped by a signal{function_text}"
    elif activity.worker_frame:
        state_text = f"\0waits for \0its dataloader, where a worker is{function_text}"
    elif activity.call == "dataloader" and activity.is_unchanged and inspection.child_stacks:
        state_text = f"\0waits for \0its dataloader{location_text}"
    elif inspection.is_exiting:
        if activity.exit_blocking_frame:
            function_text = f", held by a thread{function_text}"
        state_text = f"\0has ended the script but not exited{function_text}"
    else:
        state_text = f"\0is {'idle' if activity.is_idle else 'working'}{function_text}"
    return f"\0has not entered it, and {state_text}" if rank in analysis.absent else state_text


def format_operation(activity: RankActivity) -> str:
    if activity.awaited_collectives:
        collective = activity.awaited_collectives[0]
        group = collective.group.partition("/")[0]
        suffix = "" if group == "0" else f" of group {group}"
        return f"{collective.name} #{collective.sequence_number}{suffix}"
    public_function = None
    for frame in activity.inspection.stack:
        if is_user_file(frame.file):
            break
        if "/torch/" in frame.file and frame.function[0] != "_" and frame.function != "wrapper":
            public_function = (
                frame.function
                if public_function is None or activity.call == "setup"
                else public_function
            )
    return public_function or "a collective or a transfer"


def format_stacks(analysis: StallAnalysis) -> str:
    """Format each distinct stack once, with the ranks that share it. `>` marks user frames."""
    blocks = [
        "\n".join(
            [f"{_ROLES[role]}{format_ranks(ranks, max_spans=64)}:"]
            + [
                f"  {'>' if is_user_frame else ' '} {function} at {location}"
                for function, location, is_user_frame in _iterate_frames(stack, analysis.cwd)
            ]
        )
        for (role, stack), ranks in _group_stacks(analysis)
    ]
    return "\n\n".join([describe_stall(analysis), *format_stack_notes(analysis), *blocks]) + "\n"


def merge_stacks(analysis: StallAnalysis) -> dict[str, Any]:
    """Return the stacks as JSON data, truncated to the suspects' and the most common ones."""
    suspects = set(analysis.suspects)

    def get_sort_key(item: tuple[tuple[str, Stack], list[int]]) -> tuple[bool, bool, int]:
        (role, _), ranks = item
        return role != "rank", suspects.isdisjoint(ranks), -len(ranks)

    ranks_by_stack = sorted(_group_stacks(analysis), key=get_sort_key)
    return {
        "summary": describe_stall(analysis),
        "notes": format_stack_notes(analysis),
        "suspects": analysis.suspects,
        "stacks": [
            {"of": role, "ranks": ranks, "frames": list(_iterate_frames(stack, analysis.cwd))}
            for (role, stack), ranks in ranks_by_stack[:_MAX_MERGED_STACKS]
        ],
        "stacks_left_out": len(ranks_by_stack[_MAX_MERGED_STACKS:]),
    }


def _group_stacks(analysis: StallAnalysis) -> list[tuple[tuple[str, Stack], list[int]]]:
    ranks_by_stack: dict[tuple[str, Stack], list[int]] = defaultdict(list)
    for rank, activity in analysis.activities.items():
        inspection = activity.inspection
        for role, stacks in zip(
            _ROLES,
            ([inspection.stack], inspection.thread_stacks, inspection.child_stacks),
            strict=True,
        ):
            for stack in dict.fromkeys(filter(None, stacks)):
                if not is_probe_file(stack[-1].file):
                    ranks_by_stack[role, stack].append(rank)
    return sorted(ranks_by_stack.items(), key=lambda item: item[0][0] != "rank")


def _iterate_frames(stack: Stack, cwd: str) -> Iterator[tuple[str, str, bool]]:
    """Yield the function, location and whether it is user code for each frame, innermost first."""
    for frame in stack:
        if is_user_file(frame.file):
            yield frame.function, format_location(frame.file, frame.line, cwd), True
        elif not is_probe_file(frame.file):
            short_path = frame.file.partition("-packages/")[2] or os.path.basename(frame.file)
            yield frame.function, f"{short_path}:{frame.line}", False
