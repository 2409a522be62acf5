"""An old option name is an error that gives the new name, and is migrated in run records."""

import pytest

from launchpad.errors import LaunchpadError
from launchpad.spec.load import load_job, load_submission
from launchpad.spec.renames import RENAMED_OPTIONS, RenamedOption, migrate_submission


@pytest.fixture(autouse=True)
def renamed_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(RENAMED_OPTIONS, "stall_limit", RenamedOption("hang_timeout"))
    monkeypatch.setitem(RENAMED_OPTIONS, "queue", RenamedOption("partition"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--no-snapshot train.py", "--no-snapshot was renamed to --no-code-snapshot"),
        ("--hang-patience 5m train.py", "--hang-patience was renamed to --idle-timeout"),
        ("--stall-limit 5m train.py", "--stall-limit was renamed to --hang-timeout"),
        ("train.py --gpus 2 --stall-limit=5m", "--stall-limit was renamed to --hang-timeout"),
    ],
)
def test_old_flag_is_rejected(command, expected):
    with pytest.raises(LaunchpadError, match=expected):
        load_job(command.split(), {})


@pytest.mark.parametrize(
    "command", ["train.py --snapshot x", "train.py -- --stall-limit x", "train.py --save-time 5m"]
)
def test_script_argument_with_an_old_name_is_passed_to_the_script(command):
    assert load_job(command.split(), {}).args == tuple(command.split()[-2:])


def test_old_key_is_rejected_in_any_profile(tmp_path):
    (tmp_path / "launchpad.yaml").write_text("profiles:\n  unused:\n    Stall-Limit: 5m\n")
    with pytest.raises(LaunchpadError, match="line 3 was renamed to hang_timeout"):
        load_job(["train.py"], {})


def test_old_scheduler_flag_is_rejected_by_submit():
    with pytest.raises(LaunchpadError, match="--save-time was renamed to --signal-lead-time"):
        load_submission(["--on=slurm", "train.py", "--save-time=5m"], {})


@pytest.mark.parametrize("env", [{"SLURM_JOB_ID": "7"}, {"LAUNCHPAD_SITE": "k8s"}])
def test_job_queued_by_an_older_release_starts_with_its_stored_flags(env):
    arguments = ["--hang-patience=45", "--", "train.py", "--hang-patience=1"]
    spec = load_job(arguments, env | {"LAUNCHPAD_CONFIG": ""})
    assert (spec.idle_timeout, spec.args) == (45, ("--hang-patience=1",))
    with pytest.raises(LaunchpadError, match="was renamed"):
        load_job(arguments, env)


def test_recorded_timeouts_are_migrated():
    migrated = migrate_submission({"spec": {"hang_patience": 45}, "options": {"save_time": 60}})
    assert migrated == {"spec": {"idle_timeout": 45}, "options": {"signal_lead_time": 60}}


def test_recorded_names_move_to_the_model_that_has_the_new_field():
    spec = {"script": "train.py", "stall_limit": 60.0}
    migrated = migrate_submission({"spec": spec, "options": {"snapshot": False, "queue": "gpu"}})
    assert migrated == {
        "spec": {"script": "train.py", "hang_timeout": 60.0, "code_snapshot": False},
        "options": {"partition": "gpu"},
    }
    assert migrate_submission(migrated) == migrated
