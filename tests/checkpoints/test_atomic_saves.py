"""A kill at any point of a save leaves a valid checkpoint, and saves are otherwise unchanged."""

import os
import stat
import zipfile

import pytest
from soak.disk import Disk

from launchpad.errors import LaunchpadError

LOOP = """
toy = Toy().load("out/last.pt")
for step in toy.train():
    {}
"""
SAVE_METHODS = {
    "path": 'torch.save(toy.state(), "out/last.pt")',
    "keyword": 'import pathlib; torch.save(f=pathlib.Path("out/last.pt"), obj=toy.state())',
    "legacy": 'torch.save(toy.state(), "out/last.pt", _use_new_zipfile_serialization=False)',
    "file object": 'with open("out/last.pt", "wb") as f: torch.save(toy.state(), f)',
    "own rename": 'torch.save(toy.state(), "out/x.tmp"); os.replace("out/x.tmp", "out/last.pt")',
    "remove first": (
        'step > 10 and os.remove("out/last.pt"); torch.save(toy.state(), "out/last.pt")'
    ),
    "backup first": (
        'step > 10 and os.rename("out/last.pt", "out/last.bak");'
        'torch.save(toy.state(), "out/last.pt")'
    ),
    "wipe first": ('shutil.rmtree("out"); os.mkdir("out"); torch.save(toy.state(), "out/last.pt")'),
    "buffer": (
        "b = io.BytesIO(); torch.save({**toy.state(), 'kill_hook': 0}, b); "
        "f = open('out/last.pt', 'wb', 0); f.write(b.getvalue()[:999]); die_if(f'saving {step}'); "
        "f.write(b.getvalue()[999:]); f.close()"
    ),
}


@pytest.mark.parametrize("leader_dies", [False, True])
@pytest.mark.parametrize("method", SAVE_METHODS)
def test_kill_during_a_save_preserves_the_previous_checkpoint(job, method, leader_dies):
    job = job(LOOP.format(SAVE_METHODS[method]))
    job.attempt(die="saving 30", close=not leader_dies)
    if leader_dies:
        job.lose_supervisor()
    assert job.run_to_end().resume.step == 20
    assert job.steps_run() == [*range(1, 31), *range(21, 41)]
    assert job.of_type("checkpoint-resumed") == [("out/last.pt", 20)]
    assert job.of_type("checkpoint") == [("out/last.pt", step) for step in (10, 20, 30, 40)]
    assert not [name for name in job.names() if name.startswith(".")]
    assert not list(job.directory.glob(".launchpad/*/kept"))


def test_failed_run_restores_the_last_valid_checkpoint(job):
    job = job(LOOP.format(SAVE_METHODS["file object"]))
    job.attempt(die="saving 30")
    job.checkpoint_manager.finish(False)
    assert zipfile.ZipFile(job.directory / "out/last.pt").testzip() is None
    assert job.set_aside() == ["last.pt.1.aside"]


def test_checkpoints_that_a_finished_script_removes_stay_removed(job):
    job = job(LOOP.format(SAVE_METHODS["path"]) + 'os.remove("out/last.pt")')
    job.run_to_end()
    assert job.names() == job.names(".launchpad") == []


def test_earlier_runs_only_copy_survives_this_runs_first_save(job):
    first = job(LOOP.format(SAVE_METHODS["file object"]))
    first.attempt(die=25)
    first.checkpoint_manager.finish(False)
    before = first.snapshot()
    second = job(LOOP.format(SAVE_METHODS["file object"]))
    second.attempt(die="saving 30")
    second.checkpoint_manager.finish(False)
    assert second.snapshot() == before


def test_atomic_save_writes_the_same_bytes_as_a_plain_save(job):
    script = (
        'torch.save({"step": 1, "model": torch.ones(3)}, "out/é.pt"); torch.save(7, "out/a.pt")'
    )
    atomic = job(script)
    atomic.run_to_end()
    written = atomic.snapshot()
    plain = job(script, observe_only=True)
    plain.run_to_end()
    assert plain.snapshot() == written


@pytest.mark.parametrize("method", ["path", "file object"])
def test_symlink_and_mode_are_kept(job, tmp_path, method):
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/last.pt").symlink_to("../elsewhere/real.pt")
    chmod = '\n    if step == 10: os.chmod("out/last.pt", 0o640)'
    job = job(LOOP.format(SAVE_METHODS[method] + chmod))
    job.attempt(die="saving 30")
    assert job.run_to_end().resume.step == 20
    assert os.readlink(tmp_path / "out/last.pt") == "../elsewhere/real.pt"
    status = (tmp_path / "elsewhere/real.pt").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o640, 1)
    assert job.names("elsewhere") == ["real.pt"]


def test_special_files_and_errors_behave_as_in_plain_torch(job):
    job("""
        import inspect, pickle, threading
        state = Toy().state()
        torch.save(state, os.devnull)
        assert not os.path.isfile(os.devnull)

        os.mkfifo("out/pipe.pt")
        read = []
        reader = threading.Thread(target=lambda: read.append(open("out/pipe.pt", "rb").read()))
        reader.start()
        torch.save(state, "out/pipe.pt", _use_new_zipfile_serialization=False)
        reader.join()
        assert read[0] and not os.path.isfile("out/pipe.pt")

        with open("out/by-number.pt", "wb") as file:
            torch.save(state, f"/proc/self/fd/{file.fileno()}")
            assert os.fstat(file.fileno()).st_size

        for target, saved, expected_text in [
            ("nowhere/last.pt", state, "nowhere does not exist"),
            ("out/last.pt", {**state, "bad": lambda: 0}, "lambda"),
        ]:
            errors = []
            for save in (torch.save.__wrapped__, torch.save):
                os.path.exists(target) and os.remove(target)
                try:
                    save(saved, target)
                except Exception as error:
                    errors.append((str(error), repr(error.__context__)))
            assert errors[0] == errors[1] and expected_text in errors[1][0], errors

        assert sorted(os.listdir("out")) == ["by-number.pt", "pipe.pt"]
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save is torch.serialization.save
        assert list(inspect.signature(torch.save).parameters)[:2] == ["obj", "f"]
    """).run_to_end()


def test_save_inside_a_compiled_function_is_atomic(job):
    job = job("""
        toy = Toy().load("out/last.pt")
        @torch.compile(backend="eager")
        def save(x, state):
            x = x + 1
            torch.save(state, "out/last.pt")
            return x * 2
        for step in toy.train():
            assert save(torch.ones(1), toy.state()).item() == 4
    """)
    job.attempt(die="saving 30")
    assert zipfile.is_zipfile(job.directory / "out/last.pt")
    assert job.run_to_end().resume.step == 20
    assert "launchpad" not in job.log


def test_unwritable_directory_causes_an_in_place_save_and_a_warning(job):
    job = job("""
        toy = Toy()
        for name in ("last.pt", "locked.pt"):
            torch.save(toy.state(), f"out/{name}")
        os.chmod("out/last.pt", 0o666), os.chmod("out/locked.pt", 0o444), os.chmod("out", 0o555)
        os.chdir("out")
        if os.geteuid() == 0:
            os.chown("last.pt", 65534, 65534)
            os.setuid(65534)
        for step in toy.train(20):
            torch.save(toy.state(), "last.pt")
        assert torch.load("last.pt", weights_only=False)["step"] == 20
        try:
            torch.save(toy.state(), "locked.pt")
        except RuntimeError:
            print("refused")
    """)
    job.run_to_end()
    (job.directory / "out").chmod(0o755)
    assert "refused" in job.log
    assert (
        [line for line in job.messages if "in place (Permission denied)" in line]
        == job.messages
        != []
    )


def test_insufficient_disk_space_causes_an_in_place_save(job):
    job = job("""
        import errno
        class QuotaError:
            def __reduce__(self):
                if glob.glob(".launchpad/.*/kept/*"):
                    raise OSError(errno.EDQUOT, "Disk quota exceeded")
                return set, ()
        toy = Toy()
        for step in toy.train(30):
            torch.save({**toy.state(), "big": QuotaError()}, "out/last.pt")
            assert os.stat("out/last.pt").st_nlink == 1
    """)
    job.run_to_end()
    assert job.messages == [
        "saving out/last.pt in place (no room): a kill during that save would corrupt it"
    ]
    assert [step for _, step in job.of_type("checkpoint")] == [10, 20, 30]


@pytest.mark.parametrize("leader_dies", [False, True])
@pytest.mark.parametrize("method", ["path", "file object", "remove first", "wipe first"])
def test_full_disk_moves_the_backup_to_another_disk(job, tmp_path, method, leader_dies):
    with Disk.mounted(tmp_path / "disk") as disk:
        (disk.path / "out").mkdir()
        (tmp_path / "out").symlink_to(disk.path / "out")
        save = SAVE_METHODS[method].replace('"out")', 'os.path.realpath("out"))')
        job = job(LOOP.format(save))
        job.attempt(die=15)
        disk.fill()
        job.attempt(die="saving 20", close=not leader_dies)
        if leader_dies:
            job.lose_supervisor()
        disk.fill()
        with pytest.raises(LaunchpadError, match="No space left on device; its backup is"):
            job.prepare()
        disk.free()
        assert job.run_to_end().resume.step == 10
        assert job.steps_run() == [*range(1, 16), *range(11, 21), *range(11, 41)]
        assert not list(tmp_path.glob(".launchpad/launchpad-checkpoint-*"))


def test_cached_data_is_never_left_corrupt_and_is_not_a_checkpoint(job):
    job = job("""
        if not os.path.exists("out/cache.pt"):
            torch.save([torch.ones(9), KillOnPickle("caching")], "out/cache.pt")
        torch.load("out/cache.pt", weights_only=False)
    """)
    job.attempt(die="caching")
    assert job.run_to_end().resume.path is None
    assert (job.names(), job.of_type("checkpoint")) == (["cache.pt"], [])


@pytest.mark.parametrize("options", [{"atomic_saves": False}, {"observe_only": True}])
def test_saves_write_in_place_when_protection_is_disabled(job, options):
    job = job(LOOP.format(SAVE_METHODS["path"]), **options)
    job.attempt(die="saving 30")
    assert (
        not zipfile.is_zipfile(job.directory / "out/last.pt")
        or job.snapshot()["out/last.pt"][9999:] == b""
    )
    # With --observe-only no save blocks, so one may be overwritten before it is validated.
    if "atomic_saves" in options:
        assert job.of_type("checkpoint") == [("out/last.pt", 10), ("out/last.pt", 20)]
    assert ("out/last.pt", 30) not in job.of_type("checkpoint")
    assert not (job.directory / ".launchpad").exists()


@pytest.mark.parametrize(
    "save",
    [
        'torch.save(toy.state(), "out/last.pt")',
        'torch.save({"model": toy.model.state_dict(), "step": step}, "out/last.pt")',
        'torch.save(toy.model.state_dict(), "out/best.pt")',
        'torch.save(toy.model.state_dict(), open("out/model.pt", "wb"))',
        'shutil.rmtree("out"); os.mkdir("out"); torch.save(toy.state(), f"out/ckpt_{step}.pt")',
    ],
)
def test_backups_need_space_for_only_one_more_checkpoint(job, save):
    job(f"""
        toy = Toy()
        for step in toy.train(30, every=1):
            {save}
            files = glob.glob("out/*") + glob.glob(".launchpad/.*/*/*")
            assert len({{os.stat(file).st_ino for file in files}}) <= 2, files
    """).run_to_end()


def test_save_from_a_forked_child_is_reported_and_atomic(job):
    job = job("""
        toy = Toy().load(os.environ.get("LAUNCHPAD_CHECKPOINT"))
        for step in toy.train():
            if not os.fork():
                torch.save(toy.state(), "out/last.pt")
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert job.attempt(die="saving 30").progress
    assert job.run_to_end().resume.step == 20
    assert (job.names(), job.names(".launchpad")) == (["last.pt"], [])


def test_save_by_a_signal_handler_in_the_middle_of_a_save(job):
    job = job("""
        toy = Toy().load("out/last.pt")
        def save_and_exit(*_):
            torch.save(toy.state(), "out/last.pt")
            raise SystemExit(1)
        signal.signal(signal.SIGUSR1, save_and_exit)
        class Interrupt:
            def __reduce__(self):
                toy.step == 30 and signal.raise_signal(signal.SIGUSR1)
                return set, ()
        for step in toy.train():
            torch.save({**toy.state(), "interrupt": Interrupt()}, "out/last.pt")
    """)
    job.attempt()
    assert job.run_to_end().resume.step == 30


def test_rank_that_lost_its_agent_does_not_write_before_it_is_killed(job):
    job = job("""
        import time
        toy = Toy()
        for step in toy.train():
            if step == 20:
                probe.send = lambda *_, **__: False
                time.sleep = lambda seconds: os.kill(os.getpid(), signal.SIGKILL)
            torch.save(toy.state(), open("out/last.pt", "wb"))
    """)
    job.attempt(die="saving 20", close=False)
    job.lose_supervisor()
    assert job.prepare().step == 10
