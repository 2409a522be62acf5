"""An attempt that has not resumed is stopped before it overwrites or removes a checkpoint."""

import pytest

SAVE = """
for step in toy.train(60, every={every}):
    {save}
"""
CANNOT_RESUME = {
    "overwrites": ("toy = Toy()", 'torch.save(toy.state(), "out/last.pt")'),
    "opens it itself": ("toy = Toy()", 'torch.save(toy.state(), open("out/last.pt", "wb"))'),
    "rotates": (
        "toy = Toy()",
        '[os.remove(p) for p in glob.glob("out/*")]; torch.save(toy.state(), f"out/c_{step}.pt")',
    ),
    "removes its directory": (
        'shutil.rmtree("out"); os.mkdir("out"); toy = Toy()',
        'torch.save(toy.state(), "out/last.pt")',
    ),
    "saves at start-up": (
        'toy = Toy(); torch.save(toy.state(), "out/last.pt")',
        'torch.save(toy.state(), "out/last.pt")',
    ),
    "only backs it up": (
        'toy = Toy(); os.path.exists("out/last.pt") and shutil.copy("out/last.pt", "backup.pt")',
        'torch.save(toy.state(), "out/last.pt")',
    ),
    "loads only the weights": (
        'toy = Toy().load("out/last.pt"); toy.step = 0',
        'torch.save(toy.state(), "out/last.pt")',
    ),
    "loads only the weights, numbered": (
        'toy = Toy().load(find_newest("out/*")); toy.step = 0',
        'torch.save(toy.state(), f"out/c_{step}.pt")',
    ),
    "saves only weights": ("toy = Toy()", 'torch.save(toy.model.state_dict(), "out/model.pt")'),
}


@pytest.mark.parametrize("killed_at", [15, 35])
@pytest.mark.parametrize("case", CANNOT_RESUME)
def test_script_that_cannot_resume_keeps_its_checkpoint_byte_for_byte(job, case, killed_at):
    start, save = CANNOT_RESUME[case]
    job = job(start + SAVE.format(save=save, every=10))
    job.attempt(die=killed_at)
    before = job.snapshot()
    attempt = job.attempt()
    job.checkpoint_manager.finish(False)
    assert "--resume-with" in attempt.abort_error.fix
    assert "--restart-from-scratch" in attempt.abort_error.fix
    assert job.snapshot() == before != {}


def test_attempt_that_did_not_resume_is_stopped_before_its_next_save(job):
    job = job("""
        toy = Toy()
        for step in toy.train(10**9, every=30 if "DIE" in os.environ else 10**9):
            torch.save(toy.state(), "out/last.pt")
    """)
    job.attempt(die=35)
    assert "began training without out/last.pt (step 30)" in str(job.attempt().abort_error)


def test_reading_an_older_checkpoint_is_not_a_resume(job):
    job = job("""
        toy = Toy().load(max(glob.glob("out/*"), default=None))  # "5" sorts after "30"
        for step in toy.train(every=5):
            torch.save(toy.state(), f"out/ckpt_{step}.pt")
    """)
    job.attempt(die=33)
    assert "it read the older out/ckpt_5.pt" in str(job.attempt().abort_error)


def test_restart_from_scratch_is_opt_in(job):
    start, save = CANNOT_RESUME["overwrites"]
    job = job(start + SAVE.format(save=save, every=10), restart_from_scratch=True)
    job.attempt(die=35)
    assert not job.attempt(die=25).progress
    assert job.run_to_end().progress


def test_best_weights_alone_restart_from_the_beginning_and_are_copied(job):
    save = 'torch.save(toy.model.state_dict(), "out/best.pt")'
    job = job("toy = Toy()" + SAVE.format(save=save, every=10))
    job.attempt(die=35)
    best = job.snapshot()["out/best.pt"]
    assert job.run_to_end().resume.path is None
    assert [path.read_bytes() for path in job.directory.glob(".launchpad/*/aside/*")] == [best]


RESUMES = {
    "warms up first": 'toy = Toy(); list(toy.train(5)); toy = Toy().load("out/last.pt")',
    "redoes the saved step": 'toy = Toy().load("out/last.pt"); toy.step = max(0, toy.step - 1)',
    "reads through a link": (
        'toy = Toy().load("out/link")\n'
        'os.path.islink("out/link") or os.symlink("last.pt", "out/link")'
    ),
    "reads through memory": (
        "toy = Toy()\nif os.path.exists('out/last.pt'):\n"
        "    data = io.BytesIO(open('out/last.pt', 'rb').read())\n"
        "    toy.step = torch.load(data, weights_only=False)['step']"
    ),
    "saves its first weights": (
        'toy = Toy(); torch.save(toy.state(), "out/init.pt"); toy.load("out/last.pt")'
    ),
}


@pytest.mark.parametrize("case", RESUMES)
def test_script_that_resumes_is_not_stopped(job, case):
    job = job(RESUMES[case] + SAVE.format(save='torch.save(toy.state(), "out/last.pt")', every=10))
    job.attempt(die=35)
    assert job.run_to_end().progress
    assert job.of_type("checkpoint-resumed") == [("out/last.pt", 30)]


def test_rank_0_may_read_for_all(job):
    job = job(
        """
        toy = Toy().load(RANK == 0 and "out/last.pt")
        steps = [toy.step]
        dist.broadcast_object_list(steps)
        toy.step = steps[0]
        for step in toy.train(60):
            RANK == 0 and torch.save(toy.state(), "out/last.pt")
        """,
        ranks=2,
    )
    job.attempt(die=15)
    job.run_to_end()


FOLDS = """
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
for fold in range(3):
    toy = Toy().load({})
    for step in toy.train(20, trigger=f"{{fold}}:"):
        torch.save(toy.state(), f"out/fold{{fold}}.pt")
"""


@pytest.mark.parametrize("trigger", ["0:15", "1:5", "1:15", "2:15"])
def test_folds_that_load_their_own_checkpoints_resume(job, trigger):
    job = job(FOLDS.format('f"out/fold{fold}.pt"'))
    job.attempt(die=trigger)
    assert job.run_to_end().progress
    assert len(job.steps_run()) == 65


@pytest.mark.parametrize("trigger", ["0:15", "1:5", "1:15"])
def test_one_resume_option_is_never_applied_to_another_fold(job, trigger):
    job = job(FOLDS.format("args.resume"))
    job.attempt(die=trigger)
    attempt = job.attempt()
    assert "fold" in str(attempt.abort_error), job.steps_run()
    assert "fold2.pt" not in job.names()


@pytest.mark.parametrize("trigger", ["a15", "b5", "b15"])
def test_two_stages_that_load_their_own_checkpoints_resume(job, trigger):
    job = job("""
        toy = Toy().load("out/pretrain.pt")
        for step in toy.train(30, trigger="a"):
            torch.save(toy.state(), "out/pretrain.pt")
        toy = Toy().load("out/finetune.pt")
        for step in toy.train(20, trigger="b"):
            torch.save(toy.state(), "out/finetune.pt")
    """)
    job.attempt(die=trigger)
    assert job.run_to_end().progress
    assert len(job.steps_run()) == 55


def test_evaluation_restarts_with_its_own_arguments(job):
    job('toy = Toy(); list(toy.train(10)); torch.save(toy.state(), "model.pt")').run_to_end()
    job = job(
        """
        parser = argparse.ArgumentParser()
        parser.add_argument("--resume")
        state = torch.load(parser.parse_args().resume, weights_only=False)
        torch.save({"model": state["model"], "step": state["step"]}, "out/stripped.pt")
        for batch in range(4):
            torch.save({"step": batch, "logits": torch.ones(2)}, f"out/part{batch}.pt")
            die_if(batch)
        """,
        "--resume",
        "model.pt",
    )
    assert not job.attempt(die=2).progress
    resume = job.run_to_end().resume
    assert (resume.path, resume.args) == (None, ("--resume", "model.pt"))
