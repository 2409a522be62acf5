"""A save of several files, or by several ranks, is a checkpoint only when it is complete."""

import pytest

SEPARATE_FILES = """
toy = Toy()
if os.path.exists("out/model.pt"):
    toy.model.load_state_dict(torch.load("out/model.pt"))
    toy.optimizer.load_state_dict(torch.load("out/optimizer.pt"))
    toy.step = json.load(open("out/meta.json"))["step"]
    assert toy.optimizer.state_dict()["state"][0]["step"] == toy.step
for step in toy.train():
    torch.save(toy.model.state_dict(), "out/model.pt")
    die_if(f"model {step}")
    torch.save(toy.optimizer.state_dict(), "out/optimizer.pt")
    die_if(f"optimizer {step}")
    with open("out/meta.json", "w") as file:
        die_if(f"meta {step}")
        json.dump({"step": step}, file)
    die_if(f"all {step}")
print("result", toy.model.weight.sum().item())
"""
PER_RANK = """
toy = Toy().load({latest})
for step in toy.train():
    path = {path}
    os.makedirs(os.path.dirname(path), exist_ok=True)
    die_if(f"before {{step}}")
    torch.save(toy.state(), path)
    dist.barrier()
"""
DISTRIBUTED = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
toy = Toy()
def state():
    model, optimizer = get_state_dict(toy.model, toy.optimizer)
    own = {{f"own{{RANK}}": KillOnPickle(f"saving {{toy.step}}")}}
    return {{"model": model, "optimizer": optimizer, "step": toy.step, **own}}
if latest := {latest}:
    loaded = state()
    del loaded[f"own{{RANK}}"]
    dcp.load(loaded, checkpoint_id=latest)
    set_state_dict(toy.model, toy.optimizer, model_state_dict=loaded["model"],
                   optim_state_dict=loaded["optimizer"])
    toy.step = loaded["step"]
for step in toy.train():
    dcp.{save}
"""


@pytest.mark.parametrize(
    ("trigger", "resumed_at"),
    [("model 30", 20), ("optimizer 30", 20), ("meta 30", 20), ("all 30", 30)],
)
def test_files_of_two_saves_are_never_mixed(job, trigger, resumed_at):
    job = job(SEPARATE_FILES)
    job.attempt(die=trigger)
    resume = job.run_to_end().resume
    assert (job.relative(resume.path), resume.step) == ("out", resumed_at)
    assert job.steps_run() == [*range(1, 31), *range(resumed_at + 1, 41)]
    for file in (job.directory / "out").iterdir():
        file.unlink()
    job.events.clear()
    job.lose_supervisor()
    job.run_to_end()
    resumed, uninterrupted = (line for line in job.log.splitlines() if line.startswith("result"))
    assert resumed == uninterrupted


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("trigger", "resumed_at"), [("before 30", 20), ("saving 30", 20), ("before 10", 0)]
)
@pytest.mark.parametrize(
    ("path", "latest"),
    [
        ('f"out/rank{RANK}.pt"', 'f"out/rank{RANK}.pt"'),
        (
            'f"out/step_{step}/rank{RANK}.pt"',
            'find_newest("out/step_*") and find_newest("out/step_*") + f"/rank{RANK}.pt"',
        ),
    ],
    ids=["same names", "directory per step"],
)
def test_one_ranks_file_is_not_a_checkpoint(job, path, latest, trigger, resumed_at, victim):
    job = job(PER_RANK.format(path=path, latest=latest), ranks=2)
    job.attempt(die=trigger, victim=victim)
    assert (job.run_to_end().resume.step or 0) == resumed_at
    assert job.steps_run()[-(40 - resumed_at) - 1 :] == [
        resumed_at + 10,
        *range(resumed_at + 1, 41),
    ]


@pytest.mark.parametrize("trigger", ["model 10", "optimizer 10"])
def test_partial_first_save_is_discarded_when_the_script_opens_a_missing_file(job, trigger):
    job = job(SEPARATE_FILES)
    job.attempt(die=trigger)
    assert not job.attempt().succeeded
    assert job.run_to_end().resume.path is None
    assert "model.pt.1.aside" in job.set_aside()


def test_rank_in_a_directory_name_does_not_mark_a_file_as_a_shard(job):
    job = job(
        """
        toy = Toy()
        for step in toy.train():
            os.makedirs("out/lora_rank0", exist_ok=True)
            RANK or torch.save(toy.state(), "out/lora_rank0/r16.pt")
            die_if(f"after {step}")
        """,
        ranks=2,
    )
    assert job.attempt(die="after 10").progress


def test_every_rank_writing_one_file_needs_only_one_of_them(job):
    job = job(PER_RANK.format(path='"out/last.pt"', latest='"out/last.pt"'), ranks=2)
    job.attempt(die=25, victim=1)
    assert job.run_to_end().resume.step == 20
    assert job.set_aside() == []


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("save", "latest"),
    [
        ('save(state(), checkpoint_id="out/state")', 'find_newest("out/state")'),
        ('save(state(), checkpoint_id=f"out/step-{step}")', 'find_newest("out/step-*")'),
    ],
    ids=["same directory", "directory per step"],
)
def test_distributed_checkpoint_killed_inside_its_save(job, save, latest, victim):
    job = job(DISTRIBUTED.format(save=save, latest=latest), ranks=2)
    job.attempt(die="saving 30", victim=victim)
    job.lose_supervisor()
    assert job.run_to_end().resume.step == 20
    assert job.steps_run() == [*range(1, 31), *range(21, 41)]


def test_shards_of_a_complete_distributed_save_are_not_replaced_by_their_backups(job):
    save = 'save(state(), checkpoint_id="out/state")'
    job = job(DISTRIBUTED.format(save=save, latest='find_newest("out/state")'), ranks=2)
    job.attempt(die=25)
    job.run_to_end()
    assert job.steps_run() == [*range(1, 26), *range(21, 41)]


def test_asynchronous_distributed_save_is_reported(job):
    save = 'async_save({**state(), f"own{RANK}": 0}, checkpoint_id=f"out/step-{step}").result()'
    job = job(DISTRIBUTED.format(save=save, latest='find_newest("out/step-*")'), ranks=2)
    job.attempt(die=25)
    assert job.run_to_end().resume.step == 20


def test_two_models_with_a_file_each_stay_together(job):
    job = job("""
        toy = Toy().load("out/generator.pt")
        assert Toy().load("out/critic.pt").step == toy.step
        for step in toy.train():
            torch.save(toy.state(), "out/generator.pt")
            die_if(f"between {step}")
            torch.save({**toy.state(), "critic": True}, "out/critic.pt")
    """)
    job.attempt(die="between 30")
    assert job.run_to_end().resume.step == 20


def test_rotation_before_the_save_is_undone(job):
    job = job("""
        toy = Toy().load(find_newest("out/ckpt_*.pt"))
        for step in toy.train():
            for old in glob.glob("out/*"):
                os.remove(old)
            assert os.listdir("out") == []
            torch.save(toy.state(), f"out/ckpt_{step}.pt")
    """)
    job.attempt(die="saving 30")
    assert job.run_to_end().resume.step == 20
    assert job.names() == ["ckpt_40.pt"]


def test_truncated_copy_of_a_checkpoint_is_restored(job):
    job = job("""
        toy = Toy().load("out/latest.pt")
        def copy_slowly(source, target, *_):
            target.write(source.read(500)), target.flush()
            die_if(f"copying {toy.step}")
            target.write(source.read())
        shutil._fastcopy_sendfile = copy_slowly
        for step in toy.train():
            torch.save(toy.state(), f"out/model_{step}.pt")
            shutil.copy2(f"out/model_{step}.pt", "out/latest.pt")
    """)
    job.attempt(die="copying 30")
    job.run_to_end()
    assert job.steps_run() == [*range(1, 31), *range(21, 41)]


def test_save_with_a_dead_peer_does_not_delay_the_restart(job):
    job = job(
        DISTRIBUTED.format(save='save(state(), checkpoint_id="out/state")', latest="None"), ranks=2
    )
    states = []

    def record_state(rank, message):
        if message["kind"] == "checkpoint-begin" and not states:
            states.append(job.checkpoint_manager.is_saving)
            job.checkpoint_manager.record_rank_exit(1 - rank)
            states.append(job.checkpoint_manager.is_saving)
            job.kill()

    job.attempt(each_message=record_state)
    assert states == [True, False]


@pytest.mark.parametrize(
    "extra",
    [
        'open(f"out/checkpoint_{step}_done", "w").close()',
        'open("out/state.json", "w").write("{}\\n{}\\n")',
        'open("out/checkpoint_lock", "w").close(); os.remove("out/checkpoint_lock")',
        'torch.save(torch.get_rng_state(), "out/rng.pt"); os.remove("out/rng.pt")',
        'open("out/checkpoint.pth", "w").write("a format of its own")',
    ],
)
def test_unrelated_files_do_not_invalidate_a_checkpoint(job, extra):
    job = job(f"""
        toy = Toy().load("out/last.pt")
        for step in toy.train():
            torch.save(toy.state(), "out/last.pt")
            {extra}
    """)
    assert job.attempt(die=35).progress
    assert job.run_to_end().resume.step == 30
    assert job.set_aside() == []


def test_ranks_that_write_one_file_with_different_contents(job):
    script = PER_RANK.format(path='"out/last.pt"', latest='"out/last.pt"')
    job = job(script.replace("toy.state()", '{**toy.state(), "rank": RANK}'), ranks=2)
    job.attempt(die=35)
    assert job.run_to_end().resume.step == 30
    assert job.messages == []


def test_copy_in_a_temporary_directory_is_not_selected(job):
    job = job("""
        import tempfile
        toy = Toy().load(os.environ.get("LAUNCHPAD_CHECKPOINT"))
        for step in toy.train():
            with tempfile.TemporaryDirectory(dir=".") as directory:
                torch.save(toy.state(), f"{directory}/state.pt")
                shutil.copy(f"{directory}/state.pt", "out/last.pt")
    """)
    job.attempt(die=35)
    assert job.relative(job.run_to_end().resume.path) == "out/last.pt"


def test_directory_renamed_after_the_save_is_selected(job):
    job = job("""
        toy = Toy().load(find_newest("out/step_*/state.pt"))
        for step in toy.train():
            os.makedirs("out/writing", exist_ok=True)
            torch.save(toy.state(), "out/writing/state.pt")
            os.rename("out/writing", f"out/step_{step}")
            shutil.rmtree(f"out/step_{step - 10}", ignore_errors=True)
    """)
    job.attempt(die="saving 30")
    assert job.relative(job.run_to_end().resume.path) == "out/step_20/state.pt"
