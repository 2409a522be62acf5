"""`~` and `$VARIABLE` in a path are expanded or rejected, never used literally."""

from pathlib import Path

import pytest

from launchpad.errors import LaunchpadError
from launchpad.schedulers.node_command import build_node_command
from launchpad.spec.expansion import LOCAL_PATH_FIELDS
from launchpad.spec.job import Options
from launchpad.spec.load import apply_overrides, load_job, load_submission
from launchpad.spec.scheduler_options import get_options_models

ENV = {"SCRATCH": "/scratch", "USER": "ada", "HOME": "/home/ada", "EMPTY": "", "SLURM_JOB_ID": "1"}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    return tmp_path / "launchpad.yaml"


def load_fields(scheduler, *flags):
    _, spec, options = load_submission([f"--on={scheduler}", *flags, "train.py"], ENV)
    return spec.model_dump() | options.model_dump()


@pytest.mark.parametrize(
    ("scheduler", "line", "expected"),
    [
        ("slurm", "run_dir: $SCRATCH/${USER}_runs", Path("/scratch/ada_runs")),
        ("slurm", "checkpoint_dir: ~/out/$$x", Path("/home/ada/out/$x")),
        ("slurm", "python: $HOME/venv", "/home/ada/venv"),
        ("slurm", "apptainer: ~/torch.sif", "/home/ada/torch.sif"),
        ("slurm", "container_mounts: ~/a:/a,$SCRATCH", ("/home/ada/a:/a,/scratch",)),
        ("slurm", "sbatch: --output=~/logs/%j.out", ("--output=/home/ada/logs/%j.out",)),
        (
            "slurm",
            "env: [A=~/hf, B=$SCRATCH/b, C=pa$$word]",
            ("A=/home/ada/hf", "B=/scratch/b", "C=pa$$word"),
        ),
        ("slurm", "setup: cd ~/$SLURM_JOB_ID", ("cd ~/$SLURM_JOB_ID",)),
        (
            "slurm",
            "resume_with: --from ~/a b=$SCRATCH/${local_rank} ~model/head",
            ("--from", "/home/ada/a", "b=/scratch/${local_rank}", "~model/head"),
        ),
        ("k8s", "volume: data/$USER:/data", ("data/ada:/data",)),
        ("k8s", "pod_patch: ~/patch.yaml", Path("/home/ada/patch.yaml")),
    ],
)
def test_value_in_the_file_is_expanded(config, scheduler, line, expected):
    config.write_text(line)
    assert load_fields(scheduler)[line.partition(":")[0]] == expected


@pytest.mark.parametrize(
    ("scheduler", "line", "expected"),
    [
        ("slurm", "run_dir: $MISSING/runs", "$MISSING is empty or not set"),
        ("slurm", "run_dir: $EMPTY/runs", "$EMPTY is empty or not set"),
        ("slurm", "run_dir: ${SCRATCH:-/tmp}", "only $NAME and ${NAME}"),
        ("slurm", "run_dir: $(pwd)/runs", "only $NAME and ${NAME}"),
        ("slurm", "run_dir: ~no-such-user/runs", "no user's home directory"),
        ("slurm", "checkpoint_dir: /out/$SLURM_JOB_ID", "belongs to a running job"),
        ("k8s", "python: ~/venv", "differs in the pod"),
        ("k8s", "env: HF_HOME=$HOME/hf", "differs in the pod"),
    ],
)
def test_value_that_cannot_be_expanded_is_rejected(config, scheduler, line, expected):
    config.write_text(line)
    with pytest.raises(LaunchpadError, match=r"launchpad\.yaml line 1") as caught:
        load_fields(scheduler)
    assert expected in caught.value.fix


def test_key_that_is_not_in_effect_is_not_expanded(config):
    config.write_text("template: $MISSING/t\nrun_dir: $MISSING/runs")
    assert load_job(["--run-dir=/runs", "train.py"], ENV).run_dir == Path("/runs")


def test_flag_that_the_shell_did_not_expand_is_expanded():
    fields = load_fields("slurm", "--run-dir=~/r", "--log-dir=$SCRATCH/l", "--container=~/i.sqsh")
    assert (fields["run_dir"], fields["log_dir"]) == (Path("/home/ada/r"), Path("/scratch/l"))
    assert fields["container"] == "/home/ada/i.sqsh"
    resumed = apply_overrides(load_job(["train.py"], {}), {"checkpoint_dir": "~/out"})
    assert resumed.checkpoint_dir == Path("/home/ada/out")


def test_node_does_not_expand_a_path_again(config):
    config.write_text("checkpoint_dir: $$USER/a,~")
    arguments = build_node_command(load_job(["train.py"], ENV)).arguments
    on_node = load_job(arguments, ENV | {"LAUNCHPAD_CONFIG": ""})
    assert on_node.checkpoint_dir == config.parent / "$USER/a,~"


def test_every_path_option_is_expanded():
    models = (Options, *get_options_models().values())
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    assert {
        name for name in fields if "pathlib" in str(fields[name].annotation)
    } == LOCAL_PATH_FIELDS
