"""Decides whether a run under launchpad is acceptable. docs/differential-test.md has the rules."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from differential.faults import IN_SAVE_LOCATIONS
from differential.file_tree import classify_content, diff_trees
from differential.habits import EPOCH_COUNT, can_resume

_ERROR_SAVE_NAME = "interrupted.pth"  # written only after a fault, so no reference run has it
_UNCHANGED_STATEMENT = "no checkpoint was changed"
_LOG_LINE = re.compile(rb"(?m)^(?:\[rank \d+\] )?(worker \d+: .*)$")
_WORKER_PREFIX = re.compile(rb"worker \d+: ")


class Violation(NamedTuple):
    rule: str
    message: str


class Verdict(NamedTuple):
    outcome: str  # no-fault, identical, as-manual-resume, failed-intact or mismatch
    violations: list[Violation]


def evaluate_run(habits, reference, result, run_manual_resume):
    """Compare launchpad's `result` with torchrun's uninterrupted `reference`.

    `run_manual_resume()` replays the faults under torchrun, resuming by hand after each. It is
    called only if a successful `result` differs from `reference`.
    """
    violations = [
        *_check_termination(result),
        *_check_files_before_first_fault(reference, result),
        *_check_resume_statements(result),
    ]
    if result.exit_code != 0:
        outcome = "failed-intact"
        violations += _check_failure(habits, reference, result)
    elif not result.fault_points:
        outcome = "no-fault"
        violations += _check_exact_match(reference, result)
    else:
        outcome = "identical"
        violations += _check_completion(reference, result)
        differences = _compare_results(reference, result)
        if differences and _has_valid_start_state(reference, result):
            outcome = "as-manual-resume"
            differences = _compare_results(run_manual_resume(), result)
            differences += _check_best_model_survives(reference, result)
        violations += differences
    return Verdict("mismatch" if violations else outcome, violations)


def _check_termination(result):
    state = result.report and result.report["state"]
    if result.exit_code is None:
        yield Violation("termination", "launchpad did not exit before the timeout")
    elif (result.exit_code, state) not in ((0, "succeeded"), (1, "failed")):
        yield Violation("termination", f"exit code {result.exit_code} with state {state}")
    if b"a bug in" in result.stderr:
        yield Violation("termination", "launchpad reported an internal error")
    for process in result.leaked_processes:
        yield Violation("termination", f"{process} is still running")


def _check_files_before_first_fault(reference, result):
    """At each tracepoint of the first attempt, the script sees the files of the reference run."""
    all_paths = {path for point in reference.get_points() for path in point.tree}
    for expected, actual in zip(reference.get_points(), result.get_points(attempt=0), strict=False):
        if (expected.location, expected.step) != (actual.location, actual.step):
            return
        if actual.location in IN_SAVE_LOCATIONS:
            # A file that is being written can be at any stage, but no foreign path may exist.
            messages = [f"{path} exists" for path in sorted(actual.tree.keys() - all_paths)]
        else:
            messages = diff_trees(expected.tree, actual.tree)
        if messages:
            yield Violation("visible", f"at {actual.location}, step {actual.step}: {messages[0]}")
            return
        if actual.fault:
            return


def _check_resume_statements(result):
    # If rank 0 fails before its load, another rank can read the file and be ended before trace().
    is_distributed = any(point.rank for point in result.points)
    undecidable_attempts = {
        p.attempt for p in result.fault_points if p.location == "startup" and is_distributed
    }
    for attempt in result.report["attempts"] if result.report else ():
        number, stated_path = attempt["number"], attempt["resumed_from"]
        is_stated = stated_path and attempt["read_checkpoint"]  # or else "was to resume from"
        if (
            is_stated
            and number not in undecidable_attempts
            and not any(
                point.details["path"] == stated_path
                or _get_model_contents(point.tree, result.root, stated_path)
                & _get_model_contents(point.tree, result.root, point.details["path"])
                for point in result.get_points("after_load", number)
            )
        ):
            message = f'attempt {number} is reported as "resumed from {stated_path}"'
            yield Violation("statement", f"{message}, but the script did not load it")


def _get_model_contents(tree, root, path):
    parent = os.path.realpath(root / "project" / path)
    return {
        content
        for name, content in _get_models(tree).items()
        if (root / name).is_relative_to(parent)
    }


def _check_exact_match(reference, result):
    for message in diff_trees(reference.tree, result.tree):
        yield Violation("files", message)
    for path, entry in reference.tree.items():
        if entry == result.tree.get(path) and entry.byte_digest != result.tree[path].byte_digest:
            yield Violation("files", f"{path}: same value, different bytes")
    if _group_lines_by_rank(reference) != _group_lines_by_rank(result):
        yield Violation("output", "the script's output differs from the reference run's")
    if result.stderr.count(b"Traceback") > reference.stderr.count(b"Traceback"):
        yield Violation("output", "stderr has a traceback that the reference run's does not")


def _get_output_lines(result):
    """Return the lines of stdout, then the script's own log lines from stderr."""
    return [*result.stdout.split(b"\n"), *_LOG_LINE.findall(result.stderr)]


def _group_lines_by_rank(result):
    groups = {}
    for line in _get_output_lines(result):
        prefix = _WORKER_PREFIX.match(line)
        groups.setdefault(prefix and prefix[0], []).append(line)
    return groups


def _check_completion(reference, result):
    last_attempt = result.points[-1].attempt
    if not result.get_points("end", last_attempt):
        yield Violation("false-success", "the last attempt exited before the end of the script")
    fault_point = result.fault_points[-1]
    if _is_skipped_by_resume(fault_point, reference) and not any(
        (point.location, point.step) == (fault_point.location, fault_point.step)
        for point in result.get_points(attempt=last_attempt)
    ):
        message = f"no step was left, and {fault_point.location} never ran without an error"
        yield Violation("false-success", message)


def _is_skipped_by_resume(point, reference):
    """Whether the fault at `point` is an error inside the epoch loop, after the last step."""
    return (
        point.fault.kind != "kill"
        and point.step == reference.points[-1].step
        and point.location not in ("evaluation", "in_final_save", "after_final_save")
    )


def _compare_results(expected, actual):
    """Compare the files, and check that no line of output is missing. A line may be repeated."""
    expected_tree, actual_tree = (
        {path: entry for path, entry in result.tree.items() if _ERROR_SAVE_NAME not in path}
        for result in (expected, actual)
    )
    violations = [Violation("files", message) for message in diff_trees(expected_tree, actual_tree)]
    # A failed attempt can leave a progress bar unfinished, so each of its updates counts as a line.
    expected_lines, actual_lines = (
        Counter(part for line in _get_output_lines(result) for part in line.split(b"\r") if part)
        for result in (expected, actual)
    )
    if missing_lines := [line for line in expected_lines if line not in actual_lines]:
        message = f"{len(missing_lines)} lines are missing, first {missing_lines[0]!r}"
        violations.append(Violation("output", message))
    return violations


def _has_valid_start_state(reference, result):
    """Whether the last attempt restored an epoch number, or began with the initial weights."""
    [initial_point] = reference.get_points("training")
    return any(
        point.details["epoch"] > 0 or point.details == initial_point.details
        for point in result.get_points("training", result.points[-1].attempt)
    )


def _check_best_model_survives(reference, result):
    """The reference's best model, if an attempt saved it, is in the tree or at a printed path."""
    printed_paths = (
        result.root / "project" / os.fsdecode(token).rstrip(".")
        for token in re.findall(rb"[\w./=-]*/[\w./=-]+", result.stderr)
    )
    surviving_contents = {
        *_get_models(result.tree).values(),
        *(classify_content(path.read_bytes())[1] for path in filter(Path.is_file, printed_paths)),
    }
    return [
        Violation("best-model", f"{path} was replaced, and no copy of it is at a printed path")
        for path, content in _get_models(reference.tree).items()
        if "best" in Path(path).name
        and content not in surviving_contents
        and any(_get_models(point.tree).get(path) == content for point in result.fault_points)
    ]


def _check_failure(habits, reference, result):
    if not result.fault_points:
        yield Violation("gave-up", "the run failed without any fault")
        return
    if _must_succeed(habits, reference, result):
        yield Violation("gave-up", "the script can resume from its full state after this fault")
    actual_models = _get_models(result.tree)
    damaged_paths = min(
        (
            [path for path, contents in models.items() if actual_models.get(path) not in contents]
            for models in _list_acceptable_model_sets(reference, result)
        ),
        key=len,
    )
    for path in damaged_paths:
        yield Violation(
            "lost-model", f"{path} is {'changed' if path in result.tree else 'missing'}"
        )
    if damaged_paths and _UNCHANGED_STATEMENT.encode() in result.stderr:
        yield Violation("statement", f'"{_UNCHANGED_STATEMENT}" is false')


def _must_succeed(habits, reference, result):
    """Whether the run had one transient fault, from which a rerun of the script recovers."""
    fault_point, *later_points = result.fault_points
    fault = fault_point.fault
    if later_points or fault.persistence != "transient" or fault.kind == "exit":
        return False
    if not can_resume(habits):
        return False
    locations = [point.location for point in result.get_points(attempt=0)]
    is_finishing = "after_final_save" in locations or "in_final_save" in locations
    removes_state = habits["final_model"] in ("strip_optimizer", "weights_and_remove_checkpoints")
    has_unsaved_epoch = len(reference.get_points("after_save")) < EPOCH_COUNT
    return not (
        (_is_skipped_by_resume(fault_point, reference) and fault.location != "in_save")
        or (is_finishing and removes_state)
        or (is_finishing and has_unsaved_epoch and habits["initial_weights"].startswith("overw"))
        # The script has removed its only checkpoint itself.
        or (fault.location == "in_save" and "after_removal" in locations[-3:])
        # The script cannot find its first checkpoint until it has written the pointer.
        or (locations.count("after_save") == 1 and "after_rotation" not in locations)
        # Without a checkpoint to pass, the script exits on seeing its own output directory.
        or (habits["existing_output"] == "exit_unless_resuming" and "after_save" not in locations)
    )


def _get_models(tree):
    return {path: entry.content for path, entry in tree.items() if entry.kind == "model"}


def _list_acceptable_model_sets(reference, result):
    """Return the models of the first fault that got furthest, and of any attempt that passed it."""
    positions = {(p.location, p.step): index for index, p in enumerate(reference.get_points())}

    def get_position(point):
        return positions.get((point.location, point.step), -1)

    furthest_fault = max(result.fault_points, key=get_position)
    attempts = {furthest_fault.attempt} | {
        point.attempt
        for point in result.get_points()
        if point.attempt > furthest_fault.attempt
        and get_position(point) > get_position(furthest_fault)
    }
    return [_get_saved_models(reference, result, attempt) for attempt in attempts]


def _get_saved_models(reference, result, attempt):
    """Map the path of each model that `attempt` left to its acceptable contents."""
    models = {}
    for point in result.points:
        if point.attempt != attempt or point.tree is None:
            continue
        current_models = _get_models(point.tree)
        if point.location in IN_SAVE_LOCATIONS:
            # Each file of an interrupted save may be in its old or its new version.
            completed_trees = [p.tree for p in reference.get_points() if p.step == point.step]
            for tree in (point.tree, *completed_trees):
                for path in models.keys() & (new_models := _get_models(tree)).keys():
                    models[path].add(new_models[path])
        elif point.location == "after_error_save":
            models |= {p: {c} for p, c in current_models.items() if _ERROR_SAVE_NAME in p}
        else:
            models = {path: {content} for path, content in current_models.items()}
    return models
