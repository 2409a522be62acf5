"""A script cannot observe how its saves are protected, and a kill inside one loses nothing."""

import os
import subprocess
import zipfile
from pathlib import Path

import pytest
from checkpoints.rig import Job
from harness import old_python
from soak.disk import Disk

import launchpad
from launchpad.host.disk_budget import enforce_disk_budgets
from launchpad.probe.checkpointing import file_references

SAVES = {
    "path": "torch.save(toy.state(), PATH)",
    "own open": 'with open(PATH, "wb") as file: torch.save(toy.state(), file)',
    "update mode": (
        'with open(PATH, "r+b" if step > 10 else "wb") as file: '
        "file.truncate(); torch.save(toy.state(), file)"
    ),
}
READ_STEP = """
PATH = "out/last.pt"
def read_step(source):
    return torch.load(source, weights_only=False)["step"]
"""


@pytest.fixture
def other_disk(tmp_path):
    """`out` is the root of another file system than the run directory's."""
    with Disk.mounted(tmp_path / "out") as disk:
        yield disk


@pytest.fixture(params=["same disk", "other disk"])
def any_disk(request):
    if request.param == "other disk":
        request.getfixturevalue("other_disk")


@pytest.mark.parametrize("leader_dies", [False, True])
@pytest.mark.parametrize("save", SAVES)
def test_hard_link_follows_every_save_and_the_recovery(job, any_disk, save, leader_dies):
    job = job(f"""{READ_STEP}
toy = Toy().load(PATH)
assert not toy.step or read_step("out/served.pt") == toy.step
for step in toy.train():
    {SAVES[save]}
    if step == 10:
        os.link(PATH, "out/served.pt")
    assert read_step("out/served.pt") == step and os.stat(PATH).st_nlink == 2
""")
    job.attempt(die="saving 30", close=not leader_dies)
    if leader_dies:
        job.lose_supervisor()
    assert job.run_to_end().resume.step == 20
    assert job.steps_run() == [*range(1, 31), *range(21, 41)]
    assert job.names() == ["last.pt", "served.pt"]


@pytest.mark.parametrize("save", SAVES)
def test_open_descriptor_sees_every_save(job, save):
    job = job(f"""{READ_STEP}
toy = Toy().load(PATH)
reader = open(PATH, "rb", 0) if toy.step else None
for step in toy.train():
    {SAVES[save]}
    reader = reader or open(PATH, "rb", 0)
    reader.seek(0)
    assert read_step(reader) == step
""")
    job.attempt(die="saving 30")
    assert job.run_to_end().resume.step == 20


@pytest.mark.parametrize("mode", ["w+b", "wb"])
def test_file_kept_open_for_all_saves_survives_a_kill(job, mode):
    job = job(f"""
        toy = Toy().load("out/last.pt")
        file = None
        for step in toy.train():
            file = file or open("out/last.pt", "{mode}")
            file.seek(0), file.truncate()
            torch.save(toy.state(), file)
    """)
    job.attempt(die="saving 30")
    assert job.run_to_end().resume.step == 20


def test_temporary_file_is_read_through_its_handle(job):
    job("""
        import tempfile
        for saved in (Toy().model.state_dict(), [torch.ones(3)]):
            with tempfile.NamedTemporaryFile(suffix=".pt") as file:
                torch.save(saved, file.name)
                assert len(torch.load(file)) == len(saved)
    """).run_to_end()


@pytest.mark.parametrize("has_leases", [True, False])
def test_descriptor_of_another_process_is_detected(tmp_path, monkeypatch, has_leases):
    if not has_leases:
        monkeypatch.setattr(file_references, "_F_SETLEASE", -1)
    path = tmp_path.resolve() / "last.pt"
    path.write_bytes(b"1")
    assert not file_references.has_other_references(str(path), 0, 0)
    with path.open() as file:
        command = ["sh", "-c", "exec 3>&1; read line"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)
    with holder:
        assert file_references.has_other_references(str(path), 0, 0)
        assert not file_references.has_other_references(str(path), 0, agent_pid=holder.pid)
    assert not file_references.has_other_references(str(path), 0, 0)


@pytest.mark.parametrize("save", ["path", "own open", "rotation", "safetensors"])
def test_listings_show_only_the_scripts_entries(job, any_disk, save):
    statements = {
        **SAVES,
        "rotation": "step > 10 and os.remove(PATH); torch.save(toy.state(), PATH)",
        "safetensors": "save_file(toy.model.state_dict(), PATH + '.safetensors');" + SAVES["path"],
    }
    job = job(f"""
        import pathlib, toy as toy_module
        from safetensors.torch import save_file
        PATH = "out/run/last.pt"
        os.makedirs("out/run", exist_ok=True)
        def check_listings(trigger=None):
            assert os.listdir("out") == ["run"]
            assert set(os.listdir("out/run")) <= {{"last.pt", "last.pt.safetensors"}}
            matches = [path for path in pathlib.Path().rglob("*.pt")]
            assert matches in ([], [pathlib.Path(PATH)]), matches
            die_if(trigger)
        toy_module.die_if = check_listings  # called in the middle of each save
        toy = Toy().load(PATH)
        for step in toy.train():
            {statements[save]}
            check_listings()
    """)
    job.attempt(die="saving 30")
    assert "Error" not in job.log
    assert job.run_to_end().resume.step == 20


def test_working_directory_gains_only_the_run_directory(job):
    job("""
        import toy as toy_module
        before = {*os.listdir(), ".launchpad", "last.pt"}
        def check_listing(trigger):
            assert set(os.listdir()) <= before
        toy_module.die_if = check_listing
        toy = Toy()
        for step in toy.train():
            torch.save(toy.state(), "last.pt")
    """).run_to_end()


@pytest.mark.parametrize("name", ["last.pt", "a.b.pt", "checkpoint", "é.pt"])
def test_bytes_are_unchanged_below_a_non_ascii_directory(job, name):
    job(
        f"""
        os.mkdir("plain")
        state = {{"step": 1, "model": torch.ones(3)}}
        torch.save(state, "out/{name}")
        torch.save.__wrapped__(state, "plain/{name}")
        assert open("out/{name}", "rb").read() == open("plain/{name}", "rb").read()
        """,
        run_dir="läufe",
    ).run_to_end()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to use another group")
def test_new_file_inherits_the_group_of_a_setgid_directory(job):
    job("""
        os.chown("out", -1, 4321), os.chmod("out", 0o2775)
        torch.save(Toy().state(), "out/last.pt")
        assert os.stat("out/last.pt").st_gid == 4321
    """).run_to_end()


def test_data_file_written_in_place_is_restored_or_quarantined(job, other_disk):
    job = job("""
        if not os.path.exists("out/cache.pt"):
            torch.save([KillOnPickle("first")], "out/cache.pt")
        print("items", len(torch.load("out/cache.pt", weights_only=False)))
        torch.save([1, KillOnPickle("second")], "out/cache.pt")
    """)
    job.attempt(die="first")
    assert job.names() == []
    job.attempt(die="second")
    job.run_to_end()
    assert job.log.splitlines() == ["items 1", "items 1"]


def test_save_that_raises_is_not_a_checkpoint(job):
    job = job("""
        toy = Toy().load("out/last.pt")
        for step in toy.train():
            with open("out/last.pt", "wb") as file:
                is_faulty = step == 30 and os.environ.get("FAULT")
                torch.save({**toy.state(), "extra": (lambda: 0) if is_faulty else 0}, file)
    """)
    job.attempt(fault=1)
    assert job.run_to_end().resume.step == 20


@pytest.mark.parametrize("save", ["path", "own open"])
def test_child_process_save_survives_a_kill_after_the_parent_removed_the_last(job, save):
    job = job(f"""
        PATH = "out/model.pt"
        toy = Toy().load(PATH)
        for step in toy.train():
            step == 30 and os.remove(PATH)
            if not os.fork():
                {SAVES[save]}
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert job.attempt(die="saving 30").progress
    assert job.run_to_end().resume.step == 20


def test_pickled_files_in_a_step_directory_are_one_checkpoint(job):
    job = job("""
        import pickle
        toy = Toy()
        if directory := find_newest("out/checkpoint-*"):
            toy.step = pickle.load(open(f"{directory}/model.pth", "rb"))
            pickle.load(open(f"{directory}/optimizer.pth", "rb"))
        for step in toy.train():
            os.mkdir(f"out/checkpoint-{step}")
            for name in ("model", "optimizer"):
                with open(f"out/checkpoint-{step}/{name}.pth", "wb") as file:
                    die_if(f"{name} {step}")
                    pickle.dump(step, file)
    """)
    job.attempt(die="optimizer 30")
    assert job.relative(job.run_to_end().resume.path) == "out/checkpoint-20"


EXPORTS = {
    "after a removal": 'os.remove(PATH); open("out/model.onnx", "wb").write(bytes(210 * MB))',
    "by another program": (
        "os.remove(PATH); assert not os.system('head -c 210M /dev/zero > out/export')"
    ),
    "after a save": 'open("out/model.onnx", "wb").write(bytes(160 * MB))',
    "larger save": 'torch.save({**toy.state(), "padding": torch.zeros(50 * MB)}, PATH)',
    "larger stream": 'torch.save({**toy.state(), "more": torch.zeros(50 * MB)}, open(PATH, "wb"))',
}


@pytest.mark.parametrize("export", EXPORTS)
def test_backups_never_take_space_that_the_job_needs(zygote, tmp_path, export):
    with Disk.mounted(tmp_path / "disk") as disk:  # 256 MB, with the run directory on it
        script = f"""
            PATH, MB = "out/last.pt", 2**20
            toy = Toy()
            for step in toy.train(20):
                torch.save({{**toy.state(), "padding": torch.zeros(18 * MB)}}, PATH)
            {EXPORTS[export]}
            assert not os.path.exists(PATH) or torch.load(PATH, weights_only=False)["step"] == 20
            shutil.rmtree("out")
        """
        Job(zygote, disk.path.resolve(), script).run_to_end()


def test_checkpoint_beyond_the_budget_is_still_protected_during_a_save(zygote, tmp_path):
    with Disk.mounted(tmp_path / "disk") as disk:
        script = """
            toy = Toy().load("out/last.pt")
            for step in toy.train(30):
                step > 10 and os.remove("out/last.pt")
                torch.save({"padding": torch.zeros(2**23), **toy.state()}, "out/last.pt")
        """
        job = Job(zygote, disk.path.resolve(), script)
        job.attempt(die="saving 30", each_message=lambda *_: enforce_disk_budgets())
        assert job.run_to_end().resume.step == 20
        assert zipfile.is_zipfile(disk.path / "out/last.pt")


def test_python_37_reports_pathlib_and_descriptor_operations(tmp_path):
    script = """
import os, pathlib, types
from launchpad.probe.checkpointing import audit_shim
events = []
probe = types.SimpleNamespace(after_import=lambda name, patch, _: patch(__import__(name)))
audit_shim.install(probe, lambda event, arguments: events.append((event, str(arguments[0]))))
pathlib.Path("a").write_bytes(b"1")
pathlib.Path("a").rename("b")
pathlib.Path("b").replace("c")
os.close(os.open("c", os.O_WRONLY))
os.truncate("c", 0)
pathlib.Path("c").unlink()
assert list(dict.fromkeys(events)) == [
    ("open", "a"), ("os.rename", "a"), ("os.rename", "b"),
    ("open", "c"), ("os.truncate", "c"), ("os.remove", "c"),
], events
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(launchpad.__file__).parent.parent)}
    subprocess.run([old_python(), "-c", script], cwd=tmp_path, env=environment, check=True)
