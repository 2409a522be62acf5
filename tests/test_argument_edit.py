"""Each node applies a restart's argument edit to its own arguments."""

from launchpad.checkpoints.resume.argument_edit import ArgumentEdit
from launchpad.supervisor.agent.worker_group import AttemptPlan


def test_edit_finds_its_option_after_arguments_that_only_this_node_has():
    plan = AttemptPlan(ArgumentEdit("new.pt", template=("--resume", "{checkpoint}")))
    local_args = ("--node-id", "1", "--resume", "old.pt", "--lr", "1")
    expected_args = ("--node-id", "1", "--resume", "new.pt", "--lr", "1")
    assert plan.apply_argument_edit(local_args) == expected_args
