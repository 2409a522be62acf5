"""A script observes the same process in a torchrun rank, a cold rank and a rank from standby."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import DEADLINE_S

TORCHRUN = Path(sys.executable).with_name("torchrun")

LIBRARY_HEAD = """
import atexit, logging, os, random, sys
WAS_PRELOADED = not hasattr(sys.modules["__main__"], "observed")
"""
SCRIPT_HEAD = """
observed = {}
import atexit, json, os, sys, time
def write():
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    name = "observed-%s-%s.json" % (attempt, os.environ["RANK"])
    if __name__ == "__main__":
        with open(os.path.join(os.environ["OBSERVATIONS_DIRECTORY"], name), "w") as file:
            json.dump({"observed": observed, "was_preloaded": library.WAS_PRELOADED}, file)
atexit.register(write)
"""
SCRIPT_TAIL = """
import torch
class NoOpOptimizer(torch.optim.Optimizer):
    def __init__(self):
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})
    def step(self):
        pass
if __name__ == "__main__":
    NoOpOptimizer().step()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and "HOLD" in os.environ:
        while not os.path.exists(os.environ["HOLD"]):
            time.sleep(0.05)
        atexit._run_exitfuncs()
        open(os.environ["HOLD"] + os.environ["RANK"], "w").close()
        while not os.path.exists(os.environ["HOLD"] + str(int(os.environ["WORLD_SIZE"]) - 1)):
            time.sleep(0.05)
        time.sleep(0 if os.environ["RANK"] == "0" else 3600)
        os.kill(os.getpid(), 9)
"""


class Comparison:
    def __init__(self, workspace, library, script, command=("train.py",), rank_count=1):
        self.workspace, self.rank_count = workspace, rank_count
        self.command = (f"--nproc-per-node={rank_count}", *command)
        workspace.write("env/site-packages/library.py", LIBRARY_HEAD + textwrap.dedent(library))
        self.write_script(script)
        self.env = {
            "PYTHONPATH": str(workspace.path / "env/site-packages"),
            "OBSERVATIONS_DIRECTORY": str(workspace.path),
        }

    def write_script(self, script):
        self.workspace.write("train.py", SCRIPT_HEAD + textwrap.dedent(script) + SCRIPT_TAIL)

    def read_observations(self, attempt):
        files = [
            self.workspace.path / f"observed-{attempt}-{rank}.json"
            for rank in range(self.rank_count)
        ]
        records = [json.loads(file.read_text()) for file in files]
        self.was_preloaded = all(record["was_preloaded"] for record in records)
        return [record["observed"] for record in records]

    def run_under_torchrun(self):
        env = self.workspace.env | self.env
        subprocess.run(
            [TORCHRUN, *self.command],
            cwd=self.workspace.path,
            env=env,
            check=True,
            timeout=DEADLINE_S,
        )
        return self.read_observations(0)

    def run_cold_and_from_standby(self, before_restart=lambda: None):
        hold_file = self.workspace.path / "go"
        self.run = self.workspace.launch(*self.command, env=self.env | {"HOLD": str(hold_file)})
        self.run.wait_for_standby()
        before_restart()
        hold_file.touch()
        assert len(self.run.finish()["attempts"]) == 2
        return self.read_observations(0), self.read_observations(1)


PROCESS_STATE_SCRIPT = """
import signal, threading
VOLATILE = ("MASTER_", "TORCHELASTIC_", "HOLD")
def get_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(VOLATILE)}
observed["environment at the start"] = get_environment()
observed["names"] = sorted(k for k in os.environ if k != "HOLD")
observed["argv"] = sys.argv[:], getattr(sys, "orig_argv", [])[1:]
observed["path"] = sys.path[:]
observed["main"] = __name__, __file__, __package__, type(__loader__).__name__, __spec__ is None
observed["flags"] = repr(sys.flags), sys.excepthook is sys.__excepthook__
observed["sitecustomize"] = sys.modules["sitecustomize"].OWNER
observed["signals"] = [str(signal.getsignal(n)) for n in range(1, 32)]
observed["blocked signals"] = list(signal.pthread_sigmask(0, []))
observed["process"] = os.getsid(0) == os.getpid(), os.getcwd(), os.nice(0)
observed["oom score"] = open("/proc/self/oom_score_adj").read()
observed["threads"] = threading.active_count()
observed["exit order"] = order = []
atexit.register(order.append, "before the import")

os.environ["HF_HOME"] = "/set/before/the/import"
sys.path.insert(0, os.path.abspath("src"))
import library, torch, numpy, random
atexit.register(order.append, "after the import")
observed["library"] = library.VALUE
observed["environment after imports"] = get_environment()
with open("random-%s-%s" % (os.getpid(), __name__), "w") as file:
    print(random.random(), numpy.random.rand(), torch.rand(1).item(), file=file)
torch.manual_seed(0), random.seed(0)
os.environ["COMPUTED"] = os.environ["RANK"]

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        launchpad_modules = sorted(name for name in sys.modules if name.startswith("launchpad"))
        state = [__name__, sys.argv, sys.path, get_environment(), launchpad_modules]
        return json.dumps(state, sort_keys=True)

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    observed["dynamo"] = get_environment(), random.random(), torch.rand(1).item()
    if os.environ["RANK"] == "0":
        loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn")
        observed["worker"] = list(loader)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_rank_process_state_matches_torchrun(workspace):
    library = """
        main = sys.modules["__main__"]
        VALUE = os.environ["RANK"], os.environ["HF_HOME"], sys.argv[0], vars(main).get("__file__")
        os.environ["SET_BY_LIBRARY"] = "1"
        atexit.register(lambda: vars(main).get("order", []).append("library"))
    """
    arguments = ("train.py", "--lr", "a b", "", "--gpus", "-m", "${local_rank}")
    comparison = Comparison(workspace, library, PROCESS_STATE_SCRIPT, arguments, rank_count=2)
    workspace.write("env/site-packages/sitecustomize.py", "OWNER = 'the user'")
    expected = comparison.run_under_torchrun()
    cold, from_standby = comparison.run_cold_and_from_standby()
    assert cold == expected
    assert from_standby == expected
    assert comparison.was_preloaded
    assert comparison.run.wait_for_standby()["reason"] is None
    draws = [file.read_text().split() for file in workspace.path.glob("random-*-__main__")]
    assert [len(set(stream)) for stream in zip(*draws, strict=True)] == [6, 6, 6]


def test_module_entrypoint_matches_torchrun(workspace):
    script = """
        import library
        observed["main"] = sys.argv, sys.path, __file__, __spec__.name, library.VALUE
    """
    comparison = Comparison(
        workspace, "VALUE = sys.argv[:], sys.path[0]", script, ("-m", "train", "x")
    )
    assert comparison.run_cold_and_from_standby() == (comparison.run_under_torchrun(),) * 2


@pytest.mark.parametrize(
    ("library", "setup_code"),
    [
        pytest.param("VALUE = random.random()", "import random; random.seed(1)", id="seed"),
        pytest.param(
            "import torch; VALUE = torch.rand(1).item()",
            "import torch; torch.manual_seed(1)",
            id="torch seed",
        ),
        pytest.param(
            "VALUE = os.environ.get('HF_HOME')",
            "os.environ['HF_HOME'] = os.getcwd()",
            id="computed",
        ),
        pytest.param(
            "import torch; VALUE = torch.get_num_threads()",
            "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = str(1)",
            id="computed, for native code",
        ),
        pytest.param("VALUE = os.getcwd()", "os.chdir('env')", id="working directory"),
        pytest.param(
            "import user_module; VALUE = user_module.RUNS",
            "observed['first'] = 1",
            id="imports the user's code",
        ),
        pytest.param(
            "logging.basicConfig(level=40); VALUE = logging.root.level",
            "import logging; logging.basicConfig(level=10)",
            id="root logger",
        ),
    ],
)
def test_import_that_depends_on_the_script_is_not_preloaded(workspace, library, setup_code):
    workspace.write(
        "user_module.py",
        "import sys; RUNS = 'first' in vars(sys.modules['__main__']).get('observed', {})",
    )
    comparison = Comparison(
        workspace, library, f"{setup_code}\nimport library\nobserved['value'] = library.VALUE"
    )
    expected = comparison.run_under_torchrun()
    assert comparison.run_cold_and_from_standby() == (expected, expected)
    assert not comparison.was_preloaded
    assert "imports are cold from library" in comparison.run.wait_for_standby()["reason"]


@pytest.mark.parametrize("edit", ["module", "script", "shadow", "installed"])
def test_without_a_code_snapshot_edits_between_attempts_take_effect(workspace, edit):
    workspace.write("user_module.py", "VALUE = 'old'")
    library = "VALUE = os.environ.get('HF_HOME')"
    script = "import user_module, library\nobserved['value'] = user_module.VALUE, library.VALUE"
    comparison = Comparison(workspace, library, script, ("--no-code-snapshot", "train.py"))
    edits = {
        "module": lambda: workspace.write(
            "user_module.py", "import os\nVALUE = os.environ['HF_HOME'] = 'new'"
        ),
        "script": lambda: comparison.write_script(f"os.environ['HF_HOME'] = 'new'\n{script}"),
        "shadow": lambda: workspace.write("library.py", f"{LIBRARY_HEAD}VALUE = 'new'"),
        "installed": lambda: workspace.write(
            "env/site-packages/library.py", f"{LIBRARY_HEAD}VALUE = 'new'"
        ),
    }
    cold, restarted = comparison.run_cold_and_from_standby(before_restart=edits[edit])
    assert cold == [{"value": ["old", None]}]
    assert restarted == [{"value": ["new" if edit == "module" else "old", "new"]}]


@pytest.mark.parametrize("exit_statement", ["sys.exit(0)", "sys.exit(5)", "os._exit(0)", "1 / 0"])
def test_exit_code_matches_torchrun(workspace, exit_statement):
    script = workspace.write("end.py", f"import os, sys\n{exit_statement}")
    expected = subprocess.run(
        [TORCHRUN, script], capture_output=True, timeout=DEADLINE_S
    ).returncode
    assert workspace.cli("run", "--max-restarts=0", script).returncode == expected
