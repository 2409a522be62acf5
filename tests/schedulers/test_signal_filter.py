"""Signal handling in ranks, under a scheduler that signals every process of the job."""

import contextlib
import signal
import sys

import psutil
import pytest
from harness import blame, old_python

PYTHONS = pytest.mark.parametrize(
    "python", [lambda: sys.executable, old_python], ids=["new", "old"]
)
TRAINER = """
    import multiprocessing, os, signal, sys, time, warnings
    import torch

    warnings.filterwarnings("error", module="multiprocessing.forkserver")

    def on_term(*_):
        print("my handler ran")
        sys.exit(0)

    if __name__ == "__main__":
        signal.signal(signal.SIGTERM, on_term)
        save_requests = []
        signal.signal(signal.SIGUSR1, lambda *_: save_requests.append(time.monotonic()))
        weights = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weights], lr=1)
        loader = torch.utils.data.DataLoader(
            range(10**6), num_workers=1, multiprocessing_context=sys.argv[1]
        )
        manager = multiprocessing.get_context(sys.argv[1]).Manager()
        progress = manager.dict()
        for step, _ in enumerate(loader):
            progress["step"] = step
            optimizer.step()
            if step == 5:
                print("training started")
            # The delay gives the signals time to take effect.
            if save_requests and time.monotonic() > save_requests[0] + 2:
                save_requests.clear()
                state = {"model": {"w": weights}, "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, "checkpoint.pt")
                print("saved")
            time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def _enter_slurm_job(fake_slurm):
    fake_slurm.enter_job()


@pytest.mark.parametrize(
    ("python", "start"),
    [
        *((lambda: sys.executable, method) for method in ("spawn", "fork", "forkserver")),
        *((old_python, method) for method in ("fork", "forkserver")),
    ],
    ids=["spawn", "fork", "forkserver", "old-fork", "old-forkserver"],
)
def test_preempted_rank_saves_before_running_its_sigterm_handler(
    workspace, fake_slurm, python, start
):
    workspace.write("train.py", TRAINER)
    run = workspace.launch(
        "--python", python(), "--save-signal=USR1", "--no-standby", "train.py", start
    )
    run.wait_for_output("training started")
    run.wait_for_event("first-step")
    fake_slurm.set_state(job={"PreemptTime": 5, "EndTime": 2**32, "TimeLimit": "1:00"})
    for process in reversed(workspace.processes()):
        with contextlib.suppress(psutil.Error):
            process.terminate()
    run.wait(lambda: run.process.poll() is not None, "the end")
    assert blame(run.report()) == [("preempted", [])]
    assert "scontrol requeue 7" in fake_slurm.calls
    assert run.output.count("my handler ran") == 1
    assert run.output.index("] saved") < run.output.index("my handler ran")
    assert "DataLoader worker" not in run.output


@PYTHONS
def test_child_processes_of_the_script_can_still_be_terminated(workspace, python):
    workspace.write(
        "train.py",
        """
        import ctypes, multiprocessing, os, signal, subprocess, time
        import torch

        class Stuck(torch.utils.data.Dataset):
            def __len__(self):
                return 9
            def __getitem__(self, index):
                return time.sleep(3600) if index else 0

        def hold_gil(is_ready):
            is_ready.set()
            ctypes.PyDLL(None).sleep(3600)

        def exit_from_handler(is_ready):
            signal.signal(signal.SIGTERM, lambda number, _: os._exit(100 + number))
            is_ready.set()
            time.sleep(3600)

        if __name__ == "__main__":
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
            masks = dict(line.split() for line in status.splitlines() if line.startswith("Sig"))
            assert not (int(masks["SigBlk:"], 16) | int(masks["SigIgn:"], 16)) & 0x4A00, masks
            for method in ("fork", "spawn", "forkserver"):
                context = multiprocessing.get_context(method)
                for _ in range(20):
                    child = context.Process(target=time.sleep, args=(3600,))
                    child.start()
                    child.terminate()
                    child.join()
                    assert child.exitcode == -signal.SIGTERM
            for target, exit_code in ((hold_gil, -15), (exit_from_handler, 115)):
                is_ready = multiprocessing.Event()
                child = multiprocessing.Process(target=target, args=(is_ready,))
                child.start()
                is_ready.wait()
                child.terminate()
                child.join()
                assert child.exitcode == exit_code
            child = ctypes.PyDLL(None).fork()  # a native fork, without Python's hooks
            while not child:
                ctypes.PyDLL(None).pause()
            os.kill(child, signal.SIGTERM)
            assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
            with multiprocessing.Pool(2) as pool:
                pool.apply_async(time.sleep, (3600,))
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            batches = iter(torch.utils.data.DataLoader(Stuck(), **options))
            next(batches)
            (worker,) = batches._workers
            batches._shutdown_workers()
            worker.join()
            assert worker.exitcode == 0
            unfinished = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
            next(unfinished)
        """,
    )
    run = workspace.launch("--python", python(), "--no-standby", "--max-restarts=0", "train.py")
    assert blame(run.finish()) == [(None, [])]
    assert "Traceback" not in run.output


def test_sigterm_to_a_single_rank_terminates_it(workspace):
    workspace.write("train.py", "import time; print('training started'); time.sleep(3600)")
    run = workspace.launch("--max-restarts=0", "train.py")
    run.wait_for_output("training started")
    run.kill_rank(0, number=signal.SIGTERM)
    assert blame(run.finish(1)) == [("killed", [0])]
    assert "SIGTERM" in run.output
