"""Rank inference for a wrapped command's processes, and parsing of a submitted command."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.schedulers.node_command import build_node_command
from launchpad.spec.load import load_job, load_submission
from launchpad.supervisor.agent.launchers.wrapped.python_process import (
    PythonProcess,
    RankIdentity,
    get_identity_from_env,
    infer_global_rank,
    infer_local_rank,
)


def make_process(command, variables="", parent=None, has_joined=False):
    tokens = command.split()
    argv = [tokens[1], *tokens[3:]] if tokens[1] in ("-m", "-c") else tokens[1:]
    env = dict(pair.split("=") for pair in variables.split())
    created = PythonProcess.from_hello(
        1, parent, {"argv": argv, "command": tokens, "cwd": "/w", "env": env}
    )
    created.has_joined = has_joined
    return created


RANK_VARIABLES = "RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=x"
NODE_VARIABLES = "RANK=0 WORLD_SIZE=2"  # as Kubeflow sets them, for nodes


@pytest.mark.parametrize(
    ("child", "variables", "parent", "rank"),
    [
        ("python a.py", RANK_VARIABLES, make_process("python /bin/torchrun"), 5),
        (
            "python a.py",
            RANK_VARIABLES,
            make_process("python -m torch.distributed.run", NODE_VARIABLES),
            5,
        ),
        ("python a.py", RANK_VARIABLES, None, None),  # started by a shell, so identified later
        (
            "python tool.py",
            RANK_VARIABLES,
            make_process("python a.py", RANK_VARIABLES, has_joined=True),
            None,
        ),
        ("python -c x --multiprocessing-fork", RANK_VARIABLES, make_process("python a.py"), None),
        (
            "python a.py",
            "LOCAL_RANK=1 WORLD_SIZE=2",
            make_process("python a.py", has_joined=True),
            1,
        ),
        (
            "python a.py",
            "RANK=0 LOCAL_RANK=1 WORLD_SIZE=4",
            make_process("python a.py", NODE_VARIABLES, has_joined=True),
            1,
        ),
        (
            "python log.py",
            "LOCAL_RANK=0 WORLD_SIZE=2",
            make_process("python a.py", has_joined=True),
            None,
        ),
        (
            "python a.py",
            "NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4",
            make_process("python a.py", has_joined=True),
            None,
        ),
        ("python a.py", "RANK=x LOCAL_RANK=-1 WORLD_SIZE=", make_process("python launch.py"), None),
    ],
)
def test_rank_is_read_from_the_environment_only_if_a_launcher_set_it(
    child, variables, parent, rank
):
    identity = get_identity_from_env(make_process(child, variables, parent))
    assert (identity and identity.rank) == rank


def test_global_rank_of_lightning_process_on_another_node():
    child = make_process("python a.py", "NODE_RANK=2 LOCAL_RANK=1 WORLD_SIZE=12")
    assert infer_global_rank(child, RankIdentity(ranks_per_node=4)) == 9


@pytest.mark.parametrize(
    ("process", "expected_local_rank"),
    [
        (make_process("python a.py", "LOCAL_RANK=3"), 3),
        (make_process("python a.py"), 1),
        (make_process("python -c x --multiprocessing-fork", "LOCAL_RANK=0"), 1),
        (make_process("python a.py", "LOCAL_RANK=0").fork(2), 1),
    ],
)
def test_local_rank_on_another_node(process, expected_local_rank):
    assert infer_local_rank(process, 5, world_size=8, node_count=2) == expected_local_rank


def test_argument_shape_ignores_dates():
    train, rerun = (
        make_process(f"python a.py --out runs/{day}") for day in ("0131_2359", "0201_0")
    )
    assert (
        train.argument_shape
        == rerun.argument_shape
        != make_process("python a.py --prepare").argument_shape
    )
    assert make_process("python -m project.train --lr 1").program == "project.train"


@pytest.mark.parametrize(
    ("arguments", "is_wrapped"),
    [
        ("-- bash train.sh 4", True),
        ("-- tools/train.sh 4", True),
        ("-- accelerate launch train.py", True),
        ("--wrap -- ./launch", True),
        ("-- train.py --wrap", False),
        ("train.py --wrap", False),
        ("-m -- train", False),
        ("--no-python -- ./rank.sh", False),
    ],
)
def test_submit_distinguishes_a_command_from_a_script(arguments, is_wrapped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_submission(["--on", "slurm", *arguments.split()], {})[1].wrap == is_wrapped


@given(st.lists(st.text(st.characters(codec="ascii", exclude_characters="\0<:=")), max_size=5))
def test_node_command_preserves_the_wrapped_arguments(arguments):
    spec = load_job(["--wrap", "--rerun", "--", "bash", *arguments], {"LAUNCHPAD_CONFIG": ""})
    command = build_node_command(spec)
    if not command.secret_env:
        assert load_job(command.arguments, {"LAUNCHPAD_CONFIG": ""}) == spec
