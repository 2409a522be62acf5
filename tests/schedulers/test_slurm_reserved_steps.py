"""Reserved values of SLURM_STEP_ID, and the hold that follows repeated launch failures."""

import json
import sys

import pytest

from launchpad.host.slurm_step import get_srun_step_id
from launchpad.schedulers.slurm import allocation
from launchpad.spec.load import load_job

FOUR_NODE_JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "4", "SLURMD_NODENAME": "g08"}
RESERVED_STEP_IDS = ["-5", "-6", "4294967280", "4294967290", "4294967291", "batch", ""]


@pytest.mark.parametrize("step_id", ["0", "17", "4294967279"])
def test_ordinary_step_id_is_an_srun_step(step_id):
    assert get_srun_step_id({"SLURM_STEP_ID": step_id}) == step_id


@pytest.mark.parametrize("options", [[], ["--nodes=4"]])
@pytest.mark.parametrize("step_id", RESERVED_STEP_IDS)
def test_batch_script_with_reserved_step_id_uses_all_nodes(project, step_id, options):
    job_allocation = allocation.read_allocation(FOUR_NODE_JOB | {"SLURM_STEP_ID": step_id})
    assert allocation.get_srun_node_count(load_job([*options, "train.py"], {}), job_allocation) == 4


@pytest.mark.parametrize(("step_id", "expected"), [("-5", False), ("0", True)])
def test_wrapped_process_is_a_slurm_task_only_in_an_srun_step(
    workspace, fake_slurm, step_id, expected
):
    fake_slurm.enter_job()
    workspace.write(
        "show.py",
        """
        import gc
        (detector,) = (item for item in gc.get_objects() if type(item).__name__ == "RankDetector")
        print("is_slurm_task:", detector.config["is_slurm_task"])
        """,
    )
    command = (sys.executable, "show.py")
    result = workspace.cli("wrap", "--", *command, env={"SLURM_STEP_ID": step_id}, check=True)
    assert f"is_slurm_task: {expected}" in result.stdout


@pytest.mark.parametrize("state", ["PENDING", "REQUEUE_HOLD"])
def test_status_explains_a_hold_after_repeated_launch_failures(workspace, fake_slurm, state):
    workspace.write("train.py", "")
    workspace.cli("submit", "--on=slurm", "train.py", check=True)
    fake_slurm.set_state(job={"JobState": state, "Reason": "JobHoldMaxRequeue"})
    status = json.loads(workspace.cli("status", "--json", check=True).stdout)
    assert "repeated launch failures" in status["scheduler"]["summary"]
    assert "scontrol release 7" in status["scheduler"]["summary"]
