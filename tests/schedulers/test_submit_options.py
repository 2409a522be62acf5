"""Parsing of `submit` options, and their conversion to each node's command line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.errors import LaunchpadError
from launchpad.schedulers.node_command import build_node_command, restore_hidden_arguments
from launchpad.spec.job import JobSpec, Options
from launchpad.spec.load import load_job, load_submission
from launchpad.spec.scheduler_options import REPEATABLE, get_options_models

pytestmark = pytest.mark.usefixtures("project")


def load_command(command):
    return load_submission(command.split(), {})


@pytest.mark.parametrize(
    ("command", "partition", "nodes", "args"),
    [
        ("--on slurm train.py --nodes 2 --partition a --lr 1", "a", 2, "--lr 1"),
        ("train.py --on=SLURM --partition a -- --nodes 2", "a", 1, "--nodes 2"),
        ("--on slurm --nodes 2 train.py -- --partition a", None, 2, "--partition a"),
        ("--on slurm train.py --env CartPole --lr 2", None, 1, "--env CartPole --lr 2"),
    ],
)
def test_options_are_split_between_scheduler_and_script(command, partition, nodes, args):
    name, spec, options = load_command(command)
    assert (name, options.partition, spec.nodes) == ("slurm", partition, nodes)
    assert spec.args == tuple(args.split())


def test_run_passes_scheduler_flags_to_the_script():
    assert load_job(["train.py", "--partition", "a"], {}).args == ("--partition", "a")
    with pytest.raises(LaunchpadError, match="not an option"):
        load_job(["--partition", "a", "train.py"], {})


def test_one_file_serves_run_and_both_schedulers(project):
    (project / "launchpad.yaml").write_text(
        "on: slurm\nimage: x\ngpus: 2\ntime: 1:30:00\nsetup: one\n"
        "sbatch: ['#SBATCH --hold', nice]\n"
    )
    assert load_job(["train.py"], {}).gpus == 2
    _, _, options = load_command("--setup two --setup three train.py")
    assert (options.time, options.setup) == (5400, ("one", "two", "three"))
    assert options.sbatch == ("--hold", "--nice")


def test_config_variable_selects_or_disables_the_file(project):
    (project / "launchpad.yaml").write_text("gpus: 2")
    (project / "other.yaml").write_text("gpus: 3")
    assert load_job(["t.py"], {"LAUNCHPAD_CONFIG": "other.yaml"}).gpus == 3
    assert load_job(["t.py"], {"LAUNCHPAD_CONFIG": "", "LAUNCHPAD_PROFILE": "x"}).gpus is None
    with pytest.raises(LaunchpadError, match=r"cannot read .*missing\.yaml"):
        load_job(["t.py"], {"LAUNCHPAD_CONFIG": "missing.yaml"})


@pytest.mark.parametrize(
    ("time_limit", "seconds"),
    [("90m", 5400), ("12:00:00", 43200), ("2-0", 172800), ("1-02:03", 93780), ("1d 2h", 93600)],
)
def test_time_limits(time_limit, seconds):
    assert load_submission(["--on=slurm", f"--time={time_limit}", "t.py"], {})[2].time == seconds


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("train.py", "no scheduler"),
        ("--on pbs train.py", "--on cannot be 'pbs'"),
        ("--on slurm --image x train.py", "not an option for slurm"),
        ("--on slurm --partiton x train.py", "did you mean --partition"),
        ("--on slurm --time 90 train.py", "unit is ambiguous"),
        ("--on slurm --time 12:00 train.py", "unit is ambiguous"),
        ("--on slurm --time 0-0 train.py", "--time cannot be"),
        ("--on slurm --memory 64 train.py", "with its unit"),
        ("--on slurm --env A=1 --env B train.py", "--env cannot be 'B'"),
    ],
)
def test_invalid_options_are_rejected(command, expected_error):
    with pytest.raises(LaunchpadError) as caught:
        load_command(command)
    assert expected_error in f"{caught.value} {caught.value.fix}"


def test_shared_option_names_have_the_same_type_for_all_schedulers():
    kinds = {}
    for model in get_options_models().values():
        assert not model.model_fields.keys() & Options.model_fields.keys()
        for name, field in model.model_fields.items():
            kind = (field.annotation is bool, REPEATABLE in field.metadata)
            assert kinds.setdefault(name, kind) == kind, name


argument_strategy = st.text(st.characters(exclude_characters="\0"), max_size=12) | st.sampled_from(
    ["--", "--gpus", "-m", "<hidden:0>", "--hf-token", "https://me:pw@host/x"]
)
options = st.fixed_dictionaries(
    {},
    optional={
        "gpus": st.sampled_from([1, "all"]),
        "nodes": st.integers(1, 9),
        "max_restarts": st.integers(0, 5),
        "hang_timeout": st.sampled_from([0.25, 90.0, 1e9]),
        "ram_per_rank": st.sampled_from([1, 1536, 3 * 1024**3, 2 * 1024**4]),
        "standby": st.booleans(),
        "module": st.booleans(),
        "skip_checks": st.sampled_from([(), ("gpus", "shm")]),
        "local_ranks_filter": st.sampled_from([(), (0, 2)]),
        "checkpoint_dir": st.just("a b/$c"),
        "resume_with": st.sampled_from([("--from", "it's {checkpoint}"), ("--token", "x")]),
    },
)


@given(options, st.lists(argument_strategy, max_size=6))
def test_spec_round_trips_through_the_node_command(option_values, args):
    spec = JobSpec.model_validate({**option_values, "script": "-odd.py", "args": args})
    command = build_node_command(spec)
    env = dict(command.secret_env)
    assert (
        load_job(restore_hidden_arguments(command.arguments, env), {}).model_dump()
        == spec.model_dump()
    )
    assert env == {}
    assert "me:pw" not in " ".join(command.arguments)


def test_unresolved_placeholder_is_rejected():
    with pytest.raises(LaunchpadError, match="LAUNCHPAD_HIDDEN_0 is not set"):
        restore_hidden_arguments(["train.py", "--token", "<hidden:0>"], {})
