"""When exit code 0 from a restarted script counts as success."""

import textwrap
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.checkpoints.resume.failure_point import AttemptProgress, FailurePoint
from launchpad.probe.line_tracer import find_guard_lines

KILLED = FailurePoint(0, "killed", step=30)
RAISED = FailurePoint(0, "user-error", 30, False, ("train.py:9",), is_exception=True)
NON_FINITE = FailurePoint(0, "non-finite-loss", 30, False, ("train.py:9",), is_exception=True)
EXITED = FailurePoint(0, "unknown", 30, is_external=False)
CRASHED_AT_STARTUP = FailurePoint(0, "native-crash", 0, False, ("train.py:2",))
RESUMED_AT_30 = {"has_checkpoint": True, "is_resumed": True, "step_offset": 30}
RESUMED_AT_20 = RESUMED_AT_30 | {"step_offset": 20}


@pytest.mark.parametrize(
    ("point", "fields", "step_count", "expected_shortfall"),
    [
        (KILLED, {}, 0, "ended after 0 optimizer steps in total, where attempt 0 had reached 30"),
        (KILLED, RESUMED_AT_20, 9, "ended after 29"),
        (KILLED, RESUMED_AT_20, 10, None),
        (KILLED, RESUMED_AT_30, 0, None),
        (KILLED, {}, 30, None),
        (KILLED, {"has_unverified_load": True}, 5, None),
        (KILLED, {"has_unverified_load": True}, 0, "ended after 0"),
        (FailurePoint(0, "killed"), {"has_checkpoint": True}, 0, "neither loaded"),
        (RAISED, RESUMED_AT_20, 10, None),
        (RAISED, RESUMED_AT_30, 0, "skipped train.py:9"),
        (RAISED, RESUMED_AT_30 | {"has_passed_location": True}, 0, None),
        (RAISED, RESUMED_AT_30 | {"has_later_checkpoint": True}, 0, None),
        (RAISED, {"has_unverified_load": True, "has_passed_location": True}, 0, None),
        (replace(RAISED, skip_count=1), RESUMED_AT_30, 5, None),
        (replace(RAISED, skip_count=2), RESUMED_AT_30, 5, "never reached train.py:9"),
        (replace(RAISED, skip_count=2), RESUMED_AT_30 | {"has_passed_location": True}, 5, None),
        (NON_FINITE, RESUMED_AT_30 | {"has_passed_location": True}, 0, "did not repeat"),
        (EXITED, RESUMED_AT_30, 0, "did not repeat"),
        (EXITED, RESUMED_AT_30, 1, None),
        (CRASHED_AT_STARTUP, {}, 0, None),
    ],
)
def test_shortfall(point, fields, step_count, expected_shortfall):
    progress = AttemptProgress(**fields)
    progress.record_steps(0, step_count)
    shortfall = progress.find_shortfall(point)
    assert shortfall is None if expected_shortfall is None else expected_shortfall in shortfall


@given(st.integers(0, 99), st.integers(1, 99), st.integers(0, 200), st.booleans())
def test_verified_restart_that_trains_succeeds_exactly_when_it_reaches_the_failure(
    checkpoint_step, step_count, failure_step, is_external
):
    progress = AttemptProgress(has_checkpoint=True, is_resumed=True, step_offset=checkpoint_step)
    progress.record_steps(0, step_count)
    shortfall = progress.find_shortfall(FailurePoint(0, "unknown", failure_step, is_external))
    assert (shortfall is None) == (checkpoint_step + step_count >= failure_step)


def test_steps_are_those_of_the_lowest_rank_without_idle_steps():
    progress = AttemptProgress()
    progress.record_steps(1, 12)
    progress.record_steps(0, 1, trained_count=0)
    assert progress.trained_count == 12
    progress.record_steps(0, 11)
    assert progress.trained_count == 10


@pytest.mark.parametrize(
    ("source", "expected_lines"),
    [
        ("if failed:\n    log()\n    raise Error  # here", {1}),
        ("if a:\n    pass\nelif (b and\n      c):\n    raise Error  # here", {3, 4}),
        ("if ok:\n    for x in y: pass\nelse:\n    with lock:\n        raise Error  # here", {1}),
        ("try:\n    a()\n    b()\nexcept OSError:\n    raise Error  # here", {3}),
        ("if steps_left:\n    for x in y: train()\n    raise Error  # here", set()),
        ("if a:\n    while b:\n        raise Error  # here", set()),
        ("if a:\n    def evaluate():\n        raise Error  # here", set()),
        ("if not done:\n    evaluate()  # here", set()),
    ],
)
def test_guard_lines_of_an_exception(source, expected_lines):
    lines = textwrap.dedent(source).splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "# here" in text)
    assert find_guard_lines(source, line, only_raise=True) == expected_lines
