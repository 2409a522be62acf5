"""Which checkpoint is selected, how it is passed to the script, and what counts as progress."""

import os

import pytest
import torch

from launchpad.errors import LaunchpadError

NUMBERED = """
toy = Toy().load(find_newest("out/ckpt_*.pt"))
for step in toy.train():
    torch.save(toy.state(), f"out/ckpt_{step}.pt")
"""
ONE_FILE = NUMBERED.replace("ckpt_*", "last").replace("ckpt_{step}", "last")
WITH_PARSER = """
parser = argparse.ArgumentParser()
parser.add_argument({})
args = parser.parse_args()
toy = Toy().load({})
for step in toy.train():
    torch.save(toy.state(), f"out/ckpt_{{step}}.pt")
"""


@pytest.mark.parametrize(
    ("option", "load", "given_args", "expected_args"),
    [
        ('"--resume"', "args.resume", [], "--resume PATH"),
        ('"-r", "--resume-from"', "args.resume_from", ["-r", "old.pt"], "--resume-from PATH"),
        (
            '"--resume_from_checkpoint"',
            "args.resume_from_checkpoint",
            ["--resume_from_checkpoint=old.pt"],
            "--resume_from_checkpoint PATH",
        ),
        ('"--resume", action="store_true"', 'args.resume and find_newest("out/*")', [], "--resume"),
        ('"--resume", type=bool', 'args.resume and find_newest("out/*")', [], "--resume True"),
        (
            '"--resume"); parser.add_argument("opts", nargs="..."',
            "args.resume",
            ["a", "1"],
            "--resume PATH a 1",
        ),
    ],
)
def test_argparse_resume_option_is_set(job, option, load, given_args, expected_args):
    job = job(WITH_PARSER.format(option, load), *given_args)
    assert job.attempt(die=25).resume.args == tuple(given_args)
    job.lose_supervisor()
    args = job.run_to_end().resume.args
    assert " ".join(args) == expected_args.replace("PATH", str(job.directory / "out/ckpt_20.pt"))
    assert job.steps_run() == [*range(1, 26), *range(21, 41)]


def test_click_resume_option_is_set(job):
    job = job("""
        import click
        @click.command()
        @click.option("--resume", type=click.Path())
        def main(resume):
            toy = Toy().load(resume)
            for step in toy.train():
                torch.save(toy.state(), f"out/ckpt_{step}.pt")
        main(standalone_mode=False)
    """)
    job.attempt(die=25)
    job.run_to_end()
    assert job.of_type("checkpoint-resumed") == [("out/ckpt_20.pt", 20)]


@pytest.mark.parametrize(
    "option", ['"--ckpt_path"', '"--checkpoint"', '"--resume", type=int', '"--resume-epoch"']
)
def test_other_options_are_not_set(job, option):
    job = job(WITH_PARSER.format(option, "None"))
    job.attempt(die=25)
    attempt = job.attempt()
    assert attempt.resume.args == ()
    suggested = option.strip('"') if "resume" not in option else "--resume"
    assert f"--resume-with '{suggested} {{checkpoint}}'" in attempt.abort_error.fix


def test_resume_with_and_the_environment_variable_pass_the_checkpoint(job):
    load = 'os.environ.get("LAUNCHPAD_CHECKPOINT") == args.init and args.init'
    job = job(WITH_PARSER.format('"--init"', load), resume_with="--init {checkpoint}")
    assert job.attempt(die=25).resume.args == ()
    assert job.checkpoint_manager.can_resume
    job.run_to_end()
    assert job.steps_run() == [*range(1, 26), *range(21, 41)]


def test_no_auto_resume_passes_no_checkpoint(job):
    job = job(WITH_PARSER.format('"--resume"', "args.resume"), auto_resume=False)
    job.attempt(die=25)
    attempt = job.attempt()
    assert (attempt.resume.args, attempt.resume.env) == ((), {})
    assert "--no-auto-resume" in attempt.abort_error.fix


def test_full_state_is_preferred_to_best_weights_exports_and_data(job):
    job = job("""
        toy = Toy().load(os.environ.get("LAUNCHPAD_CHECKPOINT"))
        for step in toy.train(every=1):
            if step % 10 == 0:
                torch.save(toy.state(), "out/state.pt")
            if step % 4 == 0:
                torch.save(toy.state(), "out/model_best.pt")
                torch.save(toy.model.state_dict(), f"out/weights_{step}.pt")
                torch.save({"step": step, "model": toy.model.state_dict()}, "out/ema.pt")
                torch.save({"step": step, "x": torch.ones(2)}, "out/predictions.pt")
    """)
    job.attempt(die=25)
    job.run_to_end()
    assert job.of_type("checkpoint-resumed") == [("out/state.pt", 20)]


def test_another_runs_files_are_not_selected(job):
    script = WITH_PARSER.format('"--resume"', "args.resume")
    job(script).run_to_end()
    job = job(script)
    job.attempt(die=5)
    assert job.attempt(die=15).resume.path is None
    assert job.run_to_end().resume.step == 10


def test_file_overwritten_by_another_run_is_not_passed(job):
    first_job = job(ONE_FILE)
    first_job.attempt(die=25)
    job(ONE_FILE).run_to_end()
    with pytest.raises(LaunchpadError, match="no longer the file that this run saved"):
        first_job.prepare()


def test_corrupt_newest_checkpoint_is_quarantined(job):
    job = job(NUMBERED)
    job.attempt(die=35)
    os.truncate(job.directory / "out/ckpt_30.pt", 1000)
    job.run_to_end()
    assert job.steps_run() == [*range(1, 36), *range(21, 41)]
    assert job.set_aside() == ["ckpt_30.pt.1.aside"]
    assert "out/ckpt_30.pt is truncated" in job.messages[0]
    assert job.messages[1] == "falling back to out/ckpt_20.pt (step 20)"


@pytest.mark.parametrize("script", [NUMBERED, ONE_FILE], ids=["numbered", "one file"])
def test_unusable_checkpoint_falls_back_to_the_previous_one(job, script):
    job = job(script)
    job.attempt(die=35)
    job.attempt(die=31)
    retry = job.attempt(older=True, die=35)
    assert (retry.resume.step, retry.progress) == (20, False)
    assert job.steps_run()[36] == 21
    assert len(job.set_aside()) == 1


def test_only_checkpoint_is_not_quarantined_when_unusable(job):
    job = job(ONE_FILE)
    job.attempt(die=15)
    before = job.snapshot()
    with pytest.raises(LaunchpadError, match="there is no older checkpoint"):
        job.prepare(older=True)
    job.checkpoint_manager.finish(False)
    assert job.snapshot() == before


def test_losing_every_checkpoint_stops_the_run(job):
    job = job(NUMBERED)
    job.attempt(die=15)
    (job.directory / "out/ckpt_10.pt").unlink()
    with pytest.raises(LaunchpadError, match="all older checkpoints are missing or corrupt"):
        job.prepare()


def test_earlier_runs_corrupt_file_is_skipped_after_it_fails_to_load(job):
    job(NUMBERED).attempt(die=35)
    job = job(NUMBERED)
    os.truncate(job.directory / "out/ckpt_30.pt", 1000)
    assert not job.attempt().succeeded
    job.run_to_end(older=True)
    assert job.steps_run()[35:] == [*range(21, 41)]


def test_progress_is_a_later_checkpoint_made_by_training(job):
    job = job("""
        toy = Toy().load("out/last.pt")
        torch.save(toy.state(), "out/last.pt")
        try:
            for step in toy.train(every=1):
                if step % 10 == 0:
                    torch.save(toy.state(), "out/last.pt")
                assert step != int(os.environ.get("RAISE", 0))
        except AssertionError:
            torch.save(toy.state(), "out/last.pt")
            raise
    """)
    assert not job.attempt(die=5).progress
    assert not job.checkpoint_manager.can_resume
    assert job.attempt(die=15).progress
    assert not job.attempt(die=15).progress
    assert job.checkpoint_manager.can_resume
    assert not job.attempt(**{"raise": 15}).progress
    assert job.run_to_end().resume.step == 15


def test_script_without_an_optimizer_or_a_step_count_resumes(job):
    job = job("""
        state = {"w": torch.zeros(1), "step": 0}
        if os.path.exists("out/ckpt.pt"):
            state = torch.load("out/ckpt.pt")
        for step in range(state["step"] + 1, 9):
            torch.save({"w": state["w"] + step, "step": step}, "out/ckpt.pt")
            die_if(step)
    """)
    assert job.attempt(die=1).progress
    assert job.attempt(die=5).progress
    job.run_to_end()
    assert job.of_type("checkpoint-resumed") == [("out/ckpt.pt", 1), ("out/ckpt.pt", 5)]


def test_step_is_counted_when_the_state_names_only_an_epoch(job):
    job = job("""
        toy = Toy()
        if os.path.exists("out/last.pt"):
            toy.step = torch.load("out/last.pt")["epoch"] * 10
        for step in toy.train():
            torch.save({"epoch": step // 10, "net": toy.model.state_dict()}, "out/last.pt")
    """)
    job.attempt(die=25)
    job.run_to_end()
    assert [step for _, step in job.of_type("checkpoint")] == [10, 20, 30, 40]


def test_pickled_checkpoint_is_protected_too(job):
    job = job("""
        import pickle
        toy = Toy()
        if os.path.exists("out/checkpoint.pkl"):
            toy.step = pickle.load(open("out/checkpoint.pkl", "rb"))["step"]
        for step in toy.train():
            with open("out/checkpoint.pkl", "wb") as file:
                pickle.dump(toy.state(), file)
    """)
    assert job.attempt(die="saving 30").progress
    job.run_to_end()
    assert job.steps_run() == [*range(1, 31), *range(21, 41)]


def test_checkpoint_dir_selects_an_earlier_runs_newest_complete_checkpoint(job):
    script = WITH_PARSER.format('"--init"', "args.init")
    job(script).attempt(die=35)
    job = job(script, checkpoint_dir="out", resume_with="--init {checkpoint}")
    os.truncate(job.directory / "out/ckpt_30.pt", 1000)
    os.utime(job.directory / "out/ckpt_10.pt")
    first = job.attempt(die=25)
    assert (first.resume.step, first.progress) == (20, False)
    job.run_to_end()
    assert job.steps_run()[35:] == [*range(21, 26), *range(21, 41)]


def test_explicit_checkpoint_argument_overrides_checkpoint_dir(job):
    script = WITH_PARSER.format('"--init"', "args.init")
    job(script).attempt(die=35)
    options = {"checkpoint_dir": "out", "resume_with": "--init {checkpoint}"}
    job = job(script, "--init", "out/ckpt_10.pt", **options)
    job.attempt(die=25)
    assert job.run_to_end().resume.step == 20


def test_checkpoint_dir_discovers_another_programs_saves(job):
    job = job(
        """
        import subprocess
        toy = Toy().load(os.environ.get("LAUNCHPAD_CHECKPOINT"))
        for step in toy.train():
            buffer = io.BytesIO()
            torch.save(toy.state(), buffer)
            subprocess.run(["dd", f"of=out/ckpt_{step}.pt", "status=none"], input=buffer.getvalue())
        """,
        checkpoint_dir="out",
    )
    assert job.attempt(die=25).progress
    job.run_to_end()
    assert job.of_type("checkpoint-resumed") == [("out/ckpt_20.pt", 20)]


def test_checkpoint_dir_with_several_runs_in_it_is_refused(job, tmp_path):
    for name in ("a", "b"):
        (tmp_path / "out" / name).mkdir(parents=True)
        (tmp_path / "out" / name / "last.pt").touch()
    with pytest.raises(LaunchpadError, match="checkpoints in 2 directories"):
        job(NUMBERED, checkpoint_dir="out").prepare()


POINTERS = {
    "link": (
        '"out/latest"',
        'os.symlink(f"ckpt_{step}.pt", "out/new"); os.replace("out/new", "out/latest")',
    ),
    "text": (
        'os.path.exists("out/latest") and "out/" + open("out/latest").read().strip()',
        'open("out/latest", "w").write(f"ckpt_{step}.pt\\n")',
    ),
    "renamed text": (
        'os.path.exists("out/latest") and open("out/latest").read()',
        'open("out/x", "w").write(f"out/ckpt_{step}.pt"); os.replace("out/x", "out/latest")',
    ),
    "copy": ('"out/latest.pt"', 'shutil.copy(f"out/ckpt_{step}.pt", "out/latest.pt")'),
}


@pytest.mark.parametrize("kind", POINTERS)
def test_latest_pointer_is_updated_after_a_fallback(job, kind):
    latest, update_pointer = POINTERS[kind]
    job = job(NUMBERED.replace('find_newest("out/ckpt_*.pt")', latest) + f"    {update_pointer}")
    job.attempt(die=35)
    job.attempt(die=31)
    job.run_to_end(older=True)
    assert job.steps_run()[36:] == [*range(21, 41)]


def test_latest_pointer_in_checkpoint_dir_is_updated_after_a_fallback(job):
    latest, update_pointer = POINTERS["text"]
    script = NUMBERED.replace('find_newest("out/ckpt_*.pt")', latest) + f"    {update_pointer}"
    job(script).attempt(die=35)
    job = job(script, checkpoint_dir="out")
    os.truncate(job.directory / "out/ckpt_30.pt", 1000)
    job.run_to_end()
    assert job.steps_run()[35:] == [*range(21, 41)]


def test_corrupt_data_file_does_not_discard_a_valid_checkpoint(job):
    job = job(NUMBERED.replace("for step", 'torch.load("data.pt")\nfor step'))
    torch.save(1, job.directory / "data.pt")
    job.attempt(die=35)
    os.truncate(job.directory / "data.pt", 100)
    job.attempt()
    assert job.prepare(older=True).step == 30
    assert job.set_aside() == []


SAVE_PATTERNS = {
    "best state saved again": """
        best = best or toy.state()
        torch.save(best, "out/best.pt")
        torch.save(toy.state(), "out/last.pt")
    """,
    "copy when best": """
        torch.save(toy.state(), "out/checkpoint.pth.tar")
        step == 10 and shutil.copyfile("out/checkpoint.pth.tar", "out/model_best.pth.tar")
    """,
    "rename and hard links": """
        torch.save(toy.state(), "out/tmp.pth.tar")
        os.path.exists("out/last.pth.tar") and os.unlink("out/last.pth.tar")
        os.rename("out/tmp.pth.tar", "out/last.pth.tar")
        os.link("out/last.pth.tar", f"out/checkpoint-{step}.pth.tar")
    """,
    "named temporary file": """
        import tempfile
        with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
            torch.save(toy.state(), file)
        os.replace(file.name, "out/last.pt")
    """,
    "descriptor": """
        import tempfile
        descriptor, name = tempfile.mkstemp(dir="out")
        with os.fdopen(descriptor, "wb") as file:
            torch.save(toy.state(), file)
        os.replace(name, "out/model.pt")
    """,
    "thread": """
        import threading
        saver = threading.Thread(target=torch.save, args=(toy.state(), "out/last.pt"))
        saver.start(), saver.join()
    """,
}


@pytest.mark.parametrize("trigger", ["25", "saving 30"])
@pytest.mark.parametrize("pattern", SAVE_PATTERNS)
def test_common_save_patterns_resume_through_the_scripts_option(job, pattern, trigger):
    start = WITH_PARSER.format('"--resume"', "args.resume").partition("    torch.save")[0]
    job = job("best = None" + start + SAVE_PATTERNS[pattern])
    assert job.attempt(die=trigger).progress
    assert job.run_to_end().resume.step == 20
    assert job.steps_run()[-21:] == [int(trigger[-2:]), *range(21, 41)]
