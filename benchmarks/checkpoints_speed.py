"""Times the selection and validation of checkpoints, and the restart of a trainer.

    python benchmarks/checkpoints_speed.py [choose] [validate] [restart]

`validate` writes 10 GB to the temporary directory, one file at a time. ROUNDS=1 shortens `restart`.
"""

import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from launchpad.checkpoints.formats import layouts
from launchpad.checkpoints.manager.checkpoint_manager import CheckpointManager
from launchpad.spec.job import JobSpec

LAUNCHPAD = str(Path(sys.executable).with_name("launchpad"))
SCRIPTS = Path(__file__).parent.parent / "tests" / "checkpoints" / "scripts"
ENV = {**os.environ, "VIRTUAL_ENV": sys.prefix, "PYTHONPATH": str(SCRIPTS)}


def measure_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure_selection(directory: Path) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(150)))
    optimizer = torch.optim.SGD(model.parameters())
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, directory / "one"
    )
    for count in (1000, 10_000):
        out = directory / str(count)
        out.mkdir()
        for step in range(count):
            shutil.copy(directory / "one", out / f"step_{step}.pt")
        os.truncate(out / f"step_{count - 1}.pt", 999)
        spec = JobSpec(script="train.py", cwd=directory, checkpoint_dir=out)
        manager = CheckpointManager(spec, [], lambda *_, **__: None, lambda _: None)
        started = time.perf_counter()
        selected_path = manager.prepare_attempt(0, 1, False).path
        duration_s = time.perf_counter() - started
        assert selected_path == str(out / f"step_{count - 2}.pt")
        print(
            f"choose among {count} in --checkpoint-dir: {duration_s:.3f} s (target: 1 s for 1000)"
        )

        events = _simulate_run_events(directory, out, count - 1)
        spec = JobSpec(script="train.py", cwd=directory)
        started = time.perf_counter()
        manager = CheckpointManager(spec, events, lambda *_, **__: None, lambda _: None)
        replay_s = time.perf_counter() - started
        duration_s = measure_seconds(lambda manager=manager: manager.prepare_attempt(1, 1, False))
        print(
            f"choose among {count} journaled saves: {duration_s:.3f} s, "
            f"{replay_s:.3f} s more on resume"
        )


def _simulate_run_events(directory: Path, out: Path, save_count: int) -> list[dict[str, object]]:
    from launchpad.probe.checkpointing import names, writer_hooks

    events: list[dict[str, object]] = []
    spec = JobSpec(script="train.py", cwd=directory, atomic_saves=False)
    manager = CheckpointManager(
        spec, [], lambda type, **f: events.append({"type": type, **f}), print
    )
    manager.prepare_attempt(0, 1, False)
    for step in range(save_count):
        path = str(out / f"step_{step}.pt")
        common = {
            "save": step,
            "trained": step + 1,
            "steps": step + 1,
            "optimizers": 1,
            "path": path,
            "form": "file",
        }
        begin = {
            "call": None,
            "in_call": False,
            "in_error": False,
            **writer_hooks.make_trainer_contents(step + 1),
        }
        manager.handle_message(0, {"kind": "checkpoint-begin", **common, **begin})
        end = {"files": {path: names.get_fingerprint(path)}, "succeeded": True}
        manager.handle_message(0, {"kind": "checkpoint-end", **common, **end})
    assert manager.completed_save_count == save_count
    return events


def measure_validation(directory: Path) -> None:
    import torch.distributed.checkpoint as dcp

    # Pages that are never written take no memory.
    tensors = {f"{n}.weight": torch.empty(10 * 2**28 // 1000 + 1) for n in range(1000)}
    writers: dict[str, Callable[[str], object]] = {
        "zip.pt": lambda path: torch.save(tensors, path),
        "legacy.pt": lambda path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
        "model.safetensors": lambda path: safetensors.torch.save_file(tensors, path),
        "distributed": lambda path: dcp.save(tensors, checkpoint_id=path, no_dist=True),
    }
    for name, write in writers.items():
        with tempfile.TemporaryDirectory(dir=directory) as subdirectory:
            path = os.path.join(subdirectory, name)
            write(path)
            for file in filter(Path.is_file, Path(subdirectory).rglob("*")):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            duration_s = measure_seconds(lambda path=path: layouts.check_path(path))
        print(f"validate 10 GB, {name}, not cached: {duration_s:.3f} s (target: 1 s)")


def measure_restart(directory: Path) -> None:
    launchers = {
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--max-restarts=1",
        ],
        "launchpad": [LAUNCHPAD, "run"],
    }
    for framework in ("lightning", "transformers"):
        times: dict[str, list[float]] = {name: [] for name in launchers}
        for _ in range(int(os.environ.get("ROUNDS", 3))):
            for name, launcher in launchers.items():
                command = [*launcher, "--nproc-per-node=2", str(SCRIPTS / f"with_{framework}.py")]
                with tempfile.TemporaryDirectory(dir=directory) as subdirectory:
                    times[name].append(_time_kill_to_next_step(command, Path(subdirectory), name))
        torchrun_s, launchpad_s = (statistics.median(durations_s) for durations_s in times.values())
        print(
            f"kill to next step, {framework}: torchrun {torchrun_s:.2f} s, "
            f"launchpad {launchpad_s:.2f} s, "
            f"{torchrun_s / launchpad_s:.0f}x (target: 5x)"
        )


def _time_kill_to_next_step(command: list[str], directory: Path, launcher: str) -> float:
    console = directory / "console"
    env = {**ENV, "HOLD": "8", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with console.open("wb") as file:
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=file, stderr=file)

    def wait_for_pattern(pattern: str, files: str = "console") -> re.Match[str]:
        while True:
            has_ended = process.poll() is not None
            for path in directory.glob(files):
                if match := re.search(pattern, path.read_text()):
                    return match
            assert not has_ended, console.read_text()
            time.sleep(0.05)

    try:
        pid = int(wait_for_pattern(r"holding in process (\d+)")[1])
        if launcher == "launchpad":
            wait_for_pattern(r'"standby".*"ready"', ".launchpad/*/events.jsonl")
        killed_at = time.time()
        os.kill(pid, signal.SIGKILL)
        return float(wait_for_pattern(r"attempt 1 step \d+ at ([\d.]+)\n")[1]) - killed_at
    finally:
        process.terminate()
        process.wait()


def main() -> None:
    benchmarks = {
        "choose": measure_selection,
        "validate": measure_validation,
        "restart": measure_restart,
    }
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory).resolve())


if __name__ == "__main__":
    main()
