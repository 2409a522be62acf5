"""Lightning, HF Trainer, accelerate and mmengine: kills inside their saves, folds and stages."""

import re
import textwrap

import pytest
from checkpoints.rig import Job, Zygote

# Kills the rank at the fold and step, or in the save, that DIE specifies.
PRELUDE = """
import training_utils, with_lightning, with_mmengine, with_transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
step, fold = 0, 0
def on_step(now):
    global step
    step = now
    print("step", step, flush=True)
    die_if(f"{fold}:{step}")
training_utils.on_step = on_step
"""
DIE_AFTER_WRITING = """
import sys
def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith({!r}):
        die_if(f"saving {{step}}")
sys.addaudithook(audit)
"""


@pytest.fixture(scope="module")
def zygote():
    libraries = ("lightning", "transformers.trainer", "mmengine.runner", "mmengine.visualization")
    zygote = Zygote("torch", *libraries)
    yield zygote
    zygote.close()


@pytest.fixture
def job(zygote, tmp_path):
    def create_job(script, *args, directory="job", **options):
        (tmp_path / directory).mkdir(exist_ok=True)
        path = (tmp_path / directory).resolve()
        return Job(zygote, path, PRELUDE + textwrap.dedent(script), *args, **options)

    return create_job


def parse_weights(job):
    return re.findall(r"weights ([0-9a-f]{40})", job.log)


def assert_matches_uninterrupted_run(create_job, script, trigger, repeated_steps):
    uninterrupted = create_job(script, directory="uninterrupted")
    uninterrupted.run_to_end()
    job = create_job(script)
    assert not job.attempt(die=trigger).succeeded
    job.lose_supervisor()
    job.run_to_end()
    assert (
        parse_weights(job)[-len(parse_weights(uninterrupted)) :]
        == parse_weights(uninterrupted)
        != []
    )
    assert len(job.steps_run()) == len(uninterrupted.steps_run()) + repeated_steps
    return job


ACCELERATE = """
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
naming = ProjectConfiguration("out", automatic_checkpoint_naming={automatic}, total_limit=1)
accelerator = Accelerator(cpu=True, project_config=naming)
toy = Toy()
toy.model, toy.optimizer = accelerator.prepare(toy.model, toy.optimizer)
if glob.glob("out/*/*"):
    accelerator.load_state(None if {automatic} else "out/state")
    toy.step = int(toy.optimizer.state_dict()["state"][0]["step"])
    naming.iteration = toy.step // 5
for step in toy.train(20, every=5):
    accelerator.save_state("out/state")
training_utils.print_weights(toy.model)
"""
MID_SAVE = """
from torch.serialization import _open_zipfile_writer_file as Writer
close = Writer.__exit__
def die_or_close(writer, *args):
    if os.path.basename(writer.name).startswith("optimizer"):
        die_if(f"saving {step}")
    close(writer, *args)
Writer.__exit__ = die_or_close
"""


@pytest.mark.parametrize(
    "script",
    [
        MID_SAVE + "with_transformers.train()",
        DIE_AFTER_WRITING.format("trainer_state.json") + "with_transformers.train()",
        MID_SAVE + ACCELERATE.format(automatic=False),
        MID_SAVE + ACCELERATE.format(automatic=True),
        DIE_AFTER_WRITING.format(".pth") + "with_mmengine.train()",
    ],
    ids=["hf optimizer", "hf state", "accelerate", "accelerate rotating", "mmengine rotating"],
)
def test_kill_inside_a_frameworks_save(job, script):
    assert_matches_uninterrupted_run(job, script, "saving 15", repeated_steps=5)


def test_lightning_killed_while_moving_its_file_from_another_file_system(job):
    script = """
        def move(source, target):
            with open(source, "rb") as old, open(target, "wb", 0) as new:
                new.write(old.read(500))
                die_if(f"saving {step}")
                new.write(old.read())
            os.remove(source)
        shutil.move = move
        last = ModelCheckpoint("out", filename="last", enable_version_counter=False)
        with_lightning.fit(callbacks=[last], logger=False)
    """
    job = assert_matches_uninterrupted_run(job, script, "saving 15", repeated_steps=5)
    assert job.names() == ["last.ckpt"]


FOLDS = {
    "lightning": "with_lightning.fit(2 + fold, default_root_dir='out')",
    "lightning, per-fold root": "with_lightning.fit(2 + fold, default_root_dir=f'out/{fold}')",
    "hf": "with_transformers.train(f'out/{fold}', steps=10 + 3 * fold)",
}


@pytest.mark.parametrize(("trigger", "repeated_steps"), [("0:7", 2), ("1:3", 3), ("2:7", 2)])
@pytest.mark.parametrize("case", FOLDS)
def test_each_fold_gets_its_own_checkpoint(job, case, trigger, repeated_steps):
    assert_matches_uninterrupted_run(
        job, f"for fold in range(3): {FOLDS[case]}", trigger, repeated_steps
    )


@pytest.mark.parametrize("trigger", ["1:2", "1:7"])
def test_checkpoint_of_a_skipped_fold_is_not_passed_to_another_fold(job, trigger):
    job = job("""
        for fold in range(2):
            if not os.path.exists(f"done{fold}"):
                with_lightning.fit(2 + fold, default_root_dir="out")
                open(f"done{fold}", "w").close()
    """)
    job.attempt(die=trigger)
    job.run_to_end()
    assert job.steps_run()[-1] == 15
    assert [step for _, step in job.of_type("checkpoint-resumed")] == (
        [5] if trigger == "1:7" else []
    )


@pytest.mark.parametrize(("trigger", "repeated_steps"), [("0:7", 2), ("1:3", 3), ("1:7", 2)])
def test_two_stages_in_one_directory_resume_separately(job, trigger, repeated_steps):
    script = """
        with_lightning.fit(2, default_root_dir="out")
        fold = 1
        with_lightning.fit(3, default_root_dir="out")
    """
    assert_matches_uninterrupted_run(job, script, trigger, repeated_steps)


def test_call_that_stopped_early_is_not_trained_further(job):
    script = """
        import lightning
        class Stop(lightning.Callback):
            def on_train_epoch_end(self, trainer, module):
                trainer.should_stop = trainer.current_epoch == 1
        with_lightning.fit(9, default_root_dir="out", callbacks=[Stop()])
        die_if("testing")
    """
    assert_matches_uninterrupted_run(job, script, "testing", repeated_steps=0)


def test_ambiguous_training_calls_stop_the_run(job):
    job = job("""
        while fold < 2:
            with_lightning.fit(2, default_root_dir="out")
            fold += 1
    """)
    job.attempt(die="1:7")
    before = job.snapshot()
    abort_error = job.attempt().abort_error
    assert "cannot tell which checkpoint belongs to the call" in str(abort_error)
    assert job.snapshot() == before


def test_trainer_with_a_timestamped_output_directory_resumes(job):
    script = "import time; with_transformers.train(f'out/{time.time_ns()}')"
    assert_matches_uninterrupted_run(job, script, "0:13", repeated_steps=3)


def test_script_may_be_edited_between_attempts(job):
    call = "with_lightning.fit(default_root_dir='out')"
    job = job(call)
    job.attempt(die="0:13")
    job.edit(PRELUDE + "\n# a fix\n" + call)
    job.run_to_end()
    assert job.steps_run() == [*range(1, 14), *range(11, 21)]


def test_corrupt_trainer_checkpoint_falls_back_to_previous_step(job):
    job = job("with_transformers.train(save_total_limit=3)")
    job.attempt(die="0:13")
    (job.directory / "out/checkpoint-10/optimizer.pt").write_bytes(b"PK")
    assert job.run_to_end().resume.step == 5
    assert job.set_aside() == ["checkpoint-10.1.aside"]


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("with_transformers.train(save_only_model=True)", {}),
        ("with_transformers.train()", {"auto_resume": False}),
        ("with_lightning.fit(callbacks=[ModelCheckpoint('out', save_weights_only=True)])", {}),
    ],
)
def test_trainer_that_is_not_resumed_does_not_delete_checkpoints(job, script, options):
    job = job(script, **options)
    job.attempt(die="0:18")
    before = job.snapshot()
    assert job.attempt().abort_error
    assert job.snapshot() == before


@pytest.mark.parametrize(
    "script",
    ["with_transformers.train()", "with_lightning.fit(callbacks=[ModelCheckpoint('out')])"],
)
def test_checkpoint_dir_passes_an_earlier_runs_checkpoint_to_a_trainer(job, script):
    job(script).attempt(die="0:13")
    job = job(script, checkpoint_dir="out")
    job.run_to_end()
    assert job.steps_run() == [*range(1, 14), *range(11, 21)]


@pytest.mark.parametrize(
    "script",
    ["with_transformers.train(save_steps=99)", "with_lightning.fit(enable_checkpointing=False)"],
)
def test_requested_save_is_resumed_from(job, script):
    job = job(
        "import time\n"
        "def wait_at_7(now):\n"
        "    on_step(now)\n"
        "    if now == 7 and 'DIE' in os.environ:\n"
        "        probe.send('ready')\n"
        "        while not os.path.exists('offered'): time.sleep(0.01)\n"
        "training_utils.on_step = wait_at_7\n" + script
    )

    def request_save(rank, message):
        if message["kind"] == "ready":
            job.channels[0].send(job.checkpoint_manager.request_save())
        elif message["kind"] == "checkpoint-offer":
            (job.directory / "offered").touch()

    assert job.attempt(die="0:9", each_message=request_save).progress
    assert job.run_to_end().resume.step == 7
    assert job.steps_run()[9] == 8


def test_calls_that_save_with_no_step_between_them_keep_their_own_checkpoints(job):
    script = """
        import lightning
        class SaveFirst(lightning.Callback):
            def on_train_start(self, trainer, module):
                trainer.save_checkpoint(f"out/start{fold}.ckpt")
        for fold in range(2):
            with_lightning.fit(2 + fold, default_root_dir="out", callbacks=[SaveFirst()])
    """
    assert_matches_uninterrupted_run(job, script, "1:7", repeated_steps=2)
