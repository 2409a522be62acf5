"""Option parsing: the command line, PET_* variables, launchpad.yaml and value formats."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launchpad.errors import LaunchpadError
from launchpad.spec.load import load_job
from launchpad.units import format_ranks, parse_duration, parse_size


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "launchpad.yaml"


def parse_job(command, **env):
    return load_job(command.split(), env)


@pytest.mark.parametrize(
    ("command", "gpus", "args"),
    [
        ("train.py --gpus 4 --lr 1 --gpus 2", 4, "--lr 1 --gpus 2"),
        ("train.py --gpus=4 -- --max-restarts 2 --", 4, "--max-restarts 2 --"),
        ("--gpus 4 train.py --gpus 2 -- x", 4, "--gpus 2 -- x"),
        ("-- train.py --gpus 2", None, "--gpus 2"),
        ("train.py --gpu 4", None, "--gpu 4"),
        ("train.py --help", None, "--help"),
        ("train.py --log-dir x --gpus 2", None, "--log-dir x --gpus 2"),
        ("train.py --checkpoint_dir x", None, "--checkpoint_dir x"),
        *[
            (f"train.py --{name} x", None, f"--{name} x")
            for name in ("config", "resume", "name", "seed", "dry-run", "output", "profile", "time")
        ],
    ],
)
def test_arguments_are_split_between_launchpad_and_the_script(command, gpus, args):
    spec = parse_job(command)
    assert (spec.script, spec.gpus, spec.args) == ("train.py", gpus, tuple(args.split()))


@given(st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from(["--", "--gpus", "-m"])))
def test_script_arguments_are_passed_unchanged(args):
    assert load_job(["train.py", "--gpus", "2", "--", *args], {}).args == tuple(args)
    assert load_job(["--gpus", "2", "--", "train.py", *args], {}).args == tuple(args)
    expected = args[1:] if args[:1] == ["--"] else args  # as torchrun's parser reads it
    assert load_job(["--gpus", "2", "train.py", *args], {}).args == tuple(expected)


def test_torchrun_command_line_is_accepted():
    spec = parse_job(
        "--standalone --nnodes=1:1 --nproc_per_node 8 --max_restarts=0 -t3 -m pkg.train -r 1"
    )
    assert (spec.nodes, spec.nproc_per_node, spec.max_restarts, spec.tee) == (1, 8, 0, "3")
    assert (spec.module, spec.script, spec.args) == (True, "pkg.train", ("-r", "1"))


def test_precedence_is_flag_then_pet_variable_then_profile_then_file(config):
    config.write_text(
        "max_restarts: 1\nhang_timeout: 1:30:00\nprofiles:\n  big:\n    max_restarts: 2\n"
    )
    assert parse_job("t.py").max_restarts == 1
    assert parse_job("--profile big t.py").max_restarts == 2
    assert parse_job("--profile big t.py").hang_timeout == 5400
    assert parse_job("t.py", LAUNCHPAD_PROFILE="big", PET_MAX_RESTARTS="5").max_restarts == 5
    assert parse_job("t.py --max-restarts 7", PET_MAX_RESTARTS="5").max_restarts == 7


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfgpus: 4\r\n\r\nstandby: no\r\n",
        "GPUs: '4'\nStandby: FALSE  # off\n".encode("utf-16"),
        "gpus:\xa04\nstandby:\xa0false".encode(),
        b"---\n--gpus: 04\nstandby: off\nhang-timeout:\n",
    ],
)
def test_config_file_accepts_bom_crlf_utf16_and_other_spellings(config, content):
    config.write_bytes(content)
    assert (parse_job("t.py").gpus, parse_job("t.py").standby) == (4, False)


@pytest.mark.parametrize(
    ("command", "content", "expected_fragments"),
    [
        ("t.py", "gpus: 1\nhang_timout: 5", "line 2|did you mean hang_timeout?"),
        ("t.py", "profiles:\n  a:\n    gpu: 2", "line 3|did you mean gpus?"),
        ("t.py", "gpus: 1\ngpus: 2", "line 2 sets gpus again"),
        ("t.py", "gpus:4", "a space after the colon"),
        ("t.py", "gpus: [", "not valid YAML"),
        ("t.py", "profiles:\n\ta: {}", "line 2|replace the tabs"),
        ("t.py", "```yaml\ngpus: 1\n```", "line 1|Markdown code block"),
        ("t.py", "resume_with: {checkpoint}", "in quotes"),
        ("t.py", "ram_per_rank: 96", "line 1|with its unit"),
        ("t.py", "gpus: " + "[" * 10_000, "levels deep"),
        ("t.py", "#" * 300_000, "over the limit"),
        ("--profile b t.py", "profiles: {a: {}}", "choose one of: a"),
        ("--nnodes 1:4 t.py", "", "elastic range"),
        ("--nproc 4 t.py", "", "did you mean --nproc-per-node?"),
        ("t.py --gpus 0", "", "from 1 to"),
        ("t.py --gpus", "", "needs a value"),
        ("t.py --hang-timeout soon", "", "such as 90, 10m"),
        ("t.py --resume-with={ckpt}", "", "{checkpoint}"),
        ("--gpus 2", "", "no script"),
        ("-m --no-python t", "", "only one"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_input_names_the_cause_and_the_fix(config, command, content, expected_fragments):
    config.write_text(content)
    with pytest.raises(LaunchpadError) as caught:
        parse_job(command)
    for fragment in expected_fragments.split("|"):
        assert fragment in f"{caught.value} {caught.value.fix}"


YAML_PIECES = [
    "gpus",
    "python",
    "profiles",
    "<<",
    ": ",
    "\n",
    "  ",
    "- ",
    "&a ",
    "*a",
    "~",
    "{",
    "}",
    "[",
    "]",
    "'",
    "4",
    "? ",
    "!!x ",
]


@given(
    st.binary() | st.lists(st.sampled_from(YAML_PIECES)).map(lambda parts: "".join(parts).encode())
)
def test_arbitrary_config_file_parses_or_raises_launchpad_error(config, content):
    config.write_bytes(content)
    with contextlib.suppress(LaunchpadError):
        assert parse_job("t.py").script == "t.py"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("10m", 600), ("1h 30min", 5400), ("1.5H", 5400), ("0:01:30", 90)],
)
def test_parse_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"), [("96G", 96 << 30), ("512MiB", 512 << 20), ("1.5 gb", 3 << 29)]
)
def test_parse_size(text, size):
    assert parse_size(text) == size


@given(st.sets(st.integers(0, 40), min_size=1))
def test_format_ranks_lists_exactly_the_given_ranks(ranks):
    spans = [span.split("-") for span in format_ranks(ranks, 99).partition(" ")[2].split(", ")]
    assert {rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)} == ranks
