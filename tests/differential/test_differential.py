"""A quick sample of the differential test. `python tests/differential` runs a long one."""

import pytest
from differential.combinations import COMBINATIONS_PER_SCRIPT, ScriptRunner
from differential.faults import Fault
from differential.habits import normalize_habits

# A process costs several times as much to start on the newer stacks.
SAMPLE = [
    *((f"0-{index}", "old", COMBINATIONS_PER_SCRIPT) for index in range(3)),
    ("0-3", "middle", 1),
    ("0-4", "current", 1),
]
KILL_IN_THIRD_EPOCH = Fault("kill", "step", 10)
# Reduced forms of the mismatches that long runs have found.
REGRESSIONS = {
    "error_save_is_not_passed": (
        "on_error=save_and_raise resume=latest_keyword",
        Fault("exception", "step", 10),
        "identical",
    ),
    "error_save_survives_rollback": (
        "on_error=save_and_raise layout=numbered writer=temporary_and_replace",
        Fault("exception", "in_save", 20, persistence="persistent"),
        "failed-intact",
    ),
    "failed_save_to_file_object_is_not_loaded": (
        "writer=file_object layout=numbered load_error=start_from_scratch",
        Fault("exception", "in_save", 8),
        "identical",
    ),
    "renamed_checkpoint_is_restored": (
        "writer=rename_previous_first existing_output=skip_training_if_checkpoint"
        " final_model=weights_and_remove_checkpoints",
        KILL_IN_THIRD_EPOCH,
        "failed-intact",
    ),
    "pointer_does_not_make_weights_resumable": (
        "state=weights_only layout=numbered pointer=text_file resume=path_option",
        KILL_IN_THIRD_EPOCH,
        "failed-intact",
    ),
    "copy_does_not_make_weights_resumable": (
        "state=weights_only layout=single_and_periodic child_process=sync_process"
        " resume=path_option",
        KILL_IN_THIRD_EPOCH,
        "failed-intact",
    ),
    "copy_does_not_hide_the_read_of_its_source": (
        "layout=single_and_periodic child_process=sync_process on_error=save_and_raise",
        Fault("exception", "step", 10),
        "identical",
    ),
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("script_id", "stack", "combination_count"), SAMPLE)
def test_launchpad_matches_torchrun_or_fails_with_models_intact(
    tmp_path, script_id, stack, combination_count
):
    runner = ScriptRunner.from_seed(script_id, tmp_path, {"stack": stack})
    combinations = [runner.run_combination(index) for index in range(combination_count)]
    mismatches = [str(c) for c in combinations if c.verdict.violations]
    rerun_command = f"python tests/differential --set stack={stack} ID"
    assert not mismatches, "\n".join([*mismatches, f"Rerun one with: {rerun_command}"])


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression(tmp_path, name):
    assignments, fault, expected_outcome = REGRESSIONS[name]
    habits = dict(assignment.split("=") for assignment in assignments.split())
    combination = ScriptRunner(name, normalize_habits(habits), tmp_path).run_combination(0, [fault])
    assert habits.items() <= combination.habits.items()
    assert combination.verdict.outcome == expected_outcome, str(combination)
