"""A scheduler option among the script's arguments is rejected, and both fixes are suggested."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.errors import LaunchpadError
from launchpad.spec.load import load_submission

pytestmark = pytest.mark.usefixtures("project")


def load_command(command):
    return load_submission(shlex.split(command), {})[1:]


def get_suggestions(arguments):
    with pytest.raises(LaunchpadError, match="for the scheduler or for the script") as caught:
        load_submission(arguments, {}, "render")
    lines = [line.strip() for line in caught.value.fix.splitlines()]
    return [
        line.removeprefix("launchpad render ") for line in lines if line.startswith("launchpad")
    ]


@pytest.mark.parametrize(
    ("command", "for_scheduler", "for_script"),
    [
        (
            "--on slurm --nodes 2 train.py --time 12h",
            "--on slurm --nodes 2 --time 12h train.py",
            "--on slurm --nodes 2 train.py -- --time 12h",
        ),
        (
            "train.py --on slurm --name 'a b' --gpus=8 --no-requeue data --mem 1G",
            "--on slurm --gpus=8 --no-requeue --mem 1G train.py -- --name 'a b' data",
            "--on slurm train.py -- --name 'a b' --gpus=8 --no-requeue data --mem 1G",
        ),
        (
            "--on slurm train.py --gres gpu:8 --cpus-per-task=4 --exclusive -- --lr 1",
            "--on slurm --sbatch=--gres=gpu:8 --cpus=4 --sbatch=--exclusive train.py -- --lr 1",
            "--on slurm train.py -- --gres gpu:8 --cpus-per-task=4 --exclusive --lr 1",
        ),
        (
            "--on k8s train.py --image i --env A=b",
            "--on k8s --image i --env A=b train.py",
            "--on k8s --image i train.py -- --env A=b",
        ),
    ],
)
def test_both_interpretations_are_suggested_and_valid(command, for_scheduler, for_script):
    assert get_suggestions(shlex.split(command)) == [for_scheduler, for_script]
    assert load_command(for_scheduler) != load_command(for_script)


@pytest.mark.parametrize(
    "command",
    [
        "--gpus 8 train.py --gpus 8",
        "--gpus 8 train.py --image cat.png --time_limit 3 --job_name a",
        "--gpus 8 -- train.py --time 12h",
        "--wrap -- bash train.sh --time 12h",
    ],
)
def test_unambiguous_arguments_go_to_the_script(command):
    spec, options = load_command(f"--on slurm {command}")
    assert command.endswith(" ".join([spec.script, *spec.args]))
    assert options.time is None


@given(st.lists(st.text("ab '\"$;", max_size=4)), st.lists(st.text("ab '\"$;", max_size=4)))
def test_suggestions_keep_every_other_argument(before, after):
    args = [*before, "--partition", "gpu", *after]
    suggestions = get_suggestions(["--on=slurm", "--nodes=2", "train.py", *args])
    (moved, moved_options), (unmoved, unmoved_options) = map(load_command, suggestions)
    assert (moved.args, moved_options.partition) == ((*before, *after), "gpu")
    assert (unmoved.args, unmoved_options.partition) == (tuple(args), None)


@pytest.mark.parametrize(
    ("value", "memory", "sbatch"),
    [("100G", 100 << 30, ()), ("4096", 4 << 30, ()), ("0", None, ("--mem=0",))],
)
def test_mem_option_is_parsed_like_sbatch(value, memory, sbatch):
    spec, options = load_command(f"--on slurm train.py --mem {value} --partition gpu")
    assert (spec.args, options.memory, options.sbatch) == ((), memory, sbatch)


def test_key_and_its_alias_in_one_file_are_rejected(project):
    (project / "launchpad.yaml").write_text("mem: 1G\nmemory: 2G\n")
    with pytest.raises(LaunchpadError, match="line 2 sets memory again"):
        load_command("--on slurm train.py")
