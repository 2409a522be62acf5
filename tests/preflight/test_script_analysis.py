"""A communication fault prevents a launch only if the script always initializes that backend."""

import pytest
from preflight.machines import H100, HUNG, write_files

from launchpad.preflight.script_analysis import always_initializes_backend

INIT_CALL = "dist.init_process_group('nccl')"
IN_FUNCTIONS = f"""
import os, torch.distributed as dist
def options():
    return {{}}
def setup():
    os.environ["MASTER_PORT"] = "1"
    {INIT_CALL}
def main():
    args = options()
    setup()
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    "script",
    [
        INIT_CALL,
        "init_process_group()",
        "init_process_group(rank=0, backend='nccl')",
        IN_FUNCTIONS,
        "\ufeff" + IN_FUNCTIONS.replace("\n", "\r\n"),
    ],
)
def test_unconditional_initialization_is_detected(script):
    assert always_initializes_backend(script, [], "nccl", "nccl")
    assert not always_initializes_backend(script, [], "gloo", "nccl")
    assert not always_initializes_backend(script, ["--help"], "nccl", "nccl")


@pytest.mark.parametrize(
    "script",
    [
        "",
        f"# {INIT_CALL}",
        f"def unused():\n    {INIT_CALL}",
        f"if args.distributed:\n    {INIT_CALL}",
        f"try:\n    {INIT_CALL}\nexcept RuntimeError:\n    pass",
        f"def setup():\n    if alone:\n        return\n    {INIT_CALL}\nsetup()",
        f"if args.dry_run:\n    sys.exit()\n{INIT_CALL}",
        "def again():\n    again()\nagain()",
        "init_process_group(args.backend)",
        "init_process_group(**options)",
        f"import cluster_settings\n{INIT_CALL}",
        f"from . import settings\n{INIT_CALL}",
        f"os.environ['NCCL_P2P_DISABLE'] = '1'\n{INIT_CALL}",
        f"os.environ.update(json.load(file))\n{INIT_CALL}",
        f"for name in names:\n    del os.environ[name]\n{INIT_CALL}",
        f"{INIT_CALL}\ndef f(:",
        "(" * 10_000,
    ],
    ids=lambda script: script[:40],
)
def test_conditional_or_unknown_initialization_is_uncertain(script):
    assert not always_initializes_backend(script, [], "nccl", "nccl")


def test_p2p_failure_only_warns_if_the_script_does_not_communicate(machine):
    machine.add_gpus(2, H100).mock_all_reduce(lambda env: HUNG)
    machine.get_only_problem("p2p", "fail", gpus=2)
    write_files(machine.cwd, {"train.py": "import torch\nprint('each rank scores its own shard')"})
    machine.get_only_problem("p2p", "warn", gpus=2)


def test_a_job_that_corrects_its_interface_in_a_module_runs(workspace, launch):
    workspace.write("settings.py", "import os; os.environ['GLOO_SOCKET_IFNAME'] = 'lo'")
    workspace.write("train.py", "import settings, torch\ntorch.distributed.init_process_group()")
    run = launch(
        "--nproc-per-node=2", "--no-standby", "train.py", env={"GLOO_SOCKET_IFNAME": "absent0"}
    )
    assert run.finish()["state"] == "succeeded"
    assert "warning (network-interface)" in run.output
