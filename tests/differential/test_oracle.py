"""The differential test's oracle and generator, on synthetic results."""

import ast
import pickle
import random
from pathlib import Path

import pytest
from differential.execution import Point, Result
from differential.faults import Fault
from differential.file_tree import Entry, classify_content, diff_trees, snapshot_tree
from differential.habits import DIMENSIONS, draw_habits, normalize_habits, render_script
from differential.oracle import evaluate_run

ROOT = Path("/nonexistent/tree")
CHECKPOINT, BEST = "project/checkpoint.pth", "project/model_best.pth"
INITIAL_STATE = {"epoch": 0, "weights": [0.0]}
RESUMED_STATE = {"epoch": 1, "weights": [1.0]}


def make_tree(checkpoint=None, best=None):
    contents = {CHECKPOINT: checkpoint, BEST: best}
    return {path: Entry("model", content) for path, content in contents.items() if content}


FIRST_TREE, FINAL_TREE = make_tree("epoch 1", "best 1"), make_tree("epoch 2", "best 1")
TRACE = [
    ("training", 0, {}),
    ("step", 1, {}),
    ("after_save", 2, FIRST_TREE),
    ("after_rotation", 2, FIRST_TREE),
    ("step", 3, FIRST_TREE),
    ("in_save", 4, make_tree(best="best 1")),
    ("after_save", 4, FINAL_TREE),
    ("end", 4, FINAL_TREE),
]
STEP_INDEX, IN_SAVE_INDEX, LAST_SAVE_INDEX, END_INDEX = 4, 5, 6, 7


def make_points(indices, attempt=0, start_state=INITIAL_STATE):
    return [
        Point(location, step, 0, attempt, start_state if location == "training" else {}, tree)
        for location, step, tree in (TRACE[index] for index in indices)
    ]


def make_failed_attempt(last_index=STEP_INDEX, kind="kill", persistence="transient"):
    points = make_points(range(last_index + 1))
    points[-1].fault = Fault(kind, points[-1].location, points[-1].step, persistence=persistence)
    return points


def make_resumed_attempt(first_index=STEP_INDEX, start_state=RESUMED_STATE):
    load = Point("after_load", 0, 0, 1, {"path": str(ROOT / CHECKPOINT)}, FIRST_TREE)
    return [load, *make_points([0, *range(first_index, len(TRACE))], 1, start_state)]


def make_result(points, exit_code=0, tree=FINAL_TREE, resumed_from=None, **fields):
    report = {
        "state": "failed" if exit_code else "succeeded",
        "attempts": [{"number": 1, "resumed_from": resumed_from, "read_checkpoint": True}],
    }
    fields = {"stdout": b"epoch 1\nepoch 2\n", "report": report} | fields
    return Result(ROOT, points, exit_code, tree=tree, **fields)


COMPLETE_RUN = make_points(range(len(TRACE)))
RECOVERED_RUN = make_failed_attempt() + make_resumed_attempt()
PERSISTENT_FAILURE = make_failed_attempt(persistence="persistent")
FAILED_SAVE = make_failed_attempt(IN_SAVE_INDEX, persistence="persistent")
LOSSY_TREE = make_tree("epoch 2 without momentum", "best 1")


def evaluate(result, manual_tree=FINAL_TREE):
    manual_result = make_result(RECOVERED_RUN, tree=manual_tree)
    return evaluate_run(
        normalize_habits({}), make_result(COMPLETE_RUN), result, lambda: manual_result
    )


@pytest.mark.parametrize(
    ("result", "expected_outcome"),
    [
        (make_result(COMPLETE_RUN), "no-fault"),
        (make_result(RECOVERED_RUN, resumed_from=str(ROOT / CHECKPOINT)), "identical"),
        (make_result(RECOVERED_RUN, stdout=b"epoch 1\nepoch 2\nepoch 2\n"), "identical"),
        (make_result(RECOVERED_RUN, tree=LOSSY_TREE), "as-manual-resume"),
        (make_result(PERSISTENT_FAILURE, 1, FIRST_TREE), "failed-intact"),
        (make_result(FAILED_SAVE, 1, FIRST_TREE), "failed-intact"),
    ],
)
def test_oracle_accepts_correct_results(result, expected_outcome):
    assert evaluate(result, LOSSY_TREE) == (expected_outcome, [])


@pytest.mark.parametrize(
    ("result", "expected_rules"),
    [
        (make_result(COMPLETE_RUN, tree=LOSSY_TREE), {"files"}),
        (make_result(COMPLETE_RUN, stdout=b"epoch 2\nepoch 1\n"), {"output"}),
        (make_result(COMPLETE_RUN, 1), {"gave-up"}),
        (make_result(COMPLETE_RUN, leaked_processes=["worker"]), {"termination"}),
        (make_result([Point("training", 0, tree={".staging": Entry("file")})]), {"visible"}),
        (make_result(RECOVERED_RUN, tree=LOSSY_TREE), {"files"}),
        (make_result(RECOVERED_RUN, stdout=b"epoch 1\n"), {"output"}),
        (make_result(RECOVERED_RUN, resumed_from=str(ROOT / BEST)), {"statement"}),
        (make_result(make_failed_attempt() + make_points([0], 1)), {"false-success"}),
        (
            make_result(
                make_failed_attempt(LAST_SAVE_INDEX, "exception") + make_resumed_attempt(END_INDEX)
            ),
            {"false-success"},
        ),
        (make_result(make_failed_attempt(), 1, FIRST_TREE), {"gave-up"}),
        (make_result(PERSISTENT_FAILURE, 1, make_tree("epoch 1")), {"lost-model"}),
        (make_result(FAILED_SAVE, 1, make_tree(best="best 1")), {"lost-model"}),
        (
            make_result(PERSISTENT_FAILURE, 1, {}, stderr=b"no checkpoint was changed"),
            {"lost-model", "statement"},
        ),
    ],
)
def test_oracle_rejects_incorrect_results(result, expected_rules):
    verdict = evaluate(result)
    assert (verdict.outcome, {v.rule for v in verdict.violations}) == ("mismatch", expected_rules)


def test_manual_resume_does_not_excuse_training_twice():
    fine_tuned_state = {"epoch": 0, "weights": [1.0]}
    points = make_failed_attempt() + make_resumed_attempt(1, fine_tuned_state)
    assert evaluate(make_result(points, tree=LOSSY_TREE), LOSSY_TREE).outcome == "mismatch"


def test_replaced_best_model_must_survive_at_a_printed_path(tmp_path):
    data = pickle.dumps({"weight": 1})
    (tmp_path / "copy.pth").write_bytes(data)
    best_tree = make_tree("epoch 2", classify_content(data)[1])
    reference = make_result([Point("training", 0, details=INITIAL_STATE, tree=best_tree)])
    reference.tree = best_tree
    fault_point = Point("step", 3, tree=best_tree, fault=Fault("kill", "step", 3))
    result = make_result([fault_point, *make_resumed_attempt()])

    def get_rules():
        verdict = evaluate_run(normalize_habits({}), reference, result, lambda: result)
        return [violation.rule for violation in verdict.violations]

    assert get_rules() == ["best-model"]
    result.stderr = f"the earlier file is in {tmp_path}/copy.pth.".encode()
    assert get_rules() == []


def test_snapshot_detects_broken_hard_link_and_truncated_model(tmp_path):
    data = pickle.dumps({"weight": [1.0, 2.0]})
    (tmp_path / "a.pth").write_bytes(data)
    (tmp_path / "b.pth").hardlink_to(tmp_path / "a.pth")
    linked_tree = snapshot_tree(tmp_path)
    (tmp_path / "b.pth").unlink()
    (tmp_path / "b.pth").write_bytes(data)
    assert len(diff_trees(linked_tree, snapshot_tree(tmp_path))) == 2
    assert [classify_content(part)[0] for part in (data, data[:-1])] == ["model", "file"]


def test_generator_reaches_every_habit_with_python_37_syntax():
    rng = random.Random(0)
    drawn_values = set()
    for _ in range(400):
        habits = draw_habits(rng, {})
        assert normalize_habits(habits) == habits
        ast.parse(render_script(habits), feature_version=(3, 7))
        drawn_values |= habits.items()
    assert drawn_values == {(name, value) for name in DIMENSIONS for value in DIMENSIONS[name]}
