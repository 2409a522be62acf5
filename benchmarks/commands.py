"""Times each command on a small input, and on one ten times as large.

`status`, `report`, `logs` and `top` are in records.py. sbatch is a stub that only prints a job id.

Run: python benchmarks/commands.py [--rounds 3] [FILTER]
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from running_job import wait_until

ROOT = Path(__file__).parent.parent
LAUNCHPAD = str(Path(sys.executable).with_name("launchpad"))
RECORD = ROOT / "tests" / "records" / "format-1"
K8S_OPTIONS = ("--on=k8s", "--image=trainer", "--volume=data:/data")
TRACEBACK = """\
[rank{n}]: Traceback (most recent call last):
[rank{n}]:   File "/project/train.py", line 88, in main
[rank{n}]:     loss.backward()
[rank{n}]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:{n}
"""
SAVES_ON_SIGNAL = """\
import signal, time, torch, torch.distributed as dist
save_requests = []
signal.signal(signal.SIGUSR1, lambda *_: save_requests.append(1))
dist.init_process_group("gloo")
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10**6):
    dist.barrier()
    optimizer.step()
    if save_requests and save_requests.pop() and dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "checkpoint.pt")
    time.sleep(0.05)
"""


class Project:
    def __init__(self, path: Path) -> None:
        self.path, self.stdin = path, ""
        self.write("train.py", "")
        self.write(".bin/sbatch", "#!/bin/sh\necho 7").chmod(0o755)
        search_path = f"{path / '.bin'}:{os.environ['PATH']}"
        env_overrides = {
            "XDG_STATE_HOME": str(path / ".state"),
            "VIRTUAL_ENV": sys.prefix,
            "PATH": search_path,
        }
        self.env = os.environ | env_overrides

    def write(self, name: str, text: str) -> Path:
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def cli(self, *arguments: str, exit_code: int = 0) -> str:
        result = subprocess.run(
            [LAUNCHPAD, *arguments],
            cwd=self.path,
            env=self.env,
            input=self.stdin,
            capture_output=True,
            text=True,
        )
        assert result.returncode == exit_code, result.stderr[-2000:]
        return result.stdout

    def add_runs(self, count: int) -> Project:
        (index := self.path / ".state/launchpad/runs").mkdir(parents=True)
        for run_index in range(count):
            directory = self.path / ".launchpad" / f"20260101-000000-{run_index:07}"
            shutil.copytree(RECORD, directory)
            (index / directory.name).symlink_to(directory)
        return self

    def add_code(self, files: int) -> Project:
        for n in range(files):
            lines = (f"def f{n}_{k}(x):\n    return x * {n * k % 997}\n" for k in range(100))
            self.write(f"package{n % 20}/part{n % 50}/module{n}.py", "".join(lines))
        return self

    def start_live_job(self, ranks: int) -> Project:
        self.write("train.py", SAVES_ON_SIGNAL)
        flags = ("--detach", "--no-standby", "--save-signal=USR1", f"--nproc-per-node={ranks}")
        events = (
            self.path / ".launchpad" / self.cli("run", *flags, "train.py").strip() / "events.jsonl"
        )
        wait_until(lambda: "first-step" in events.read_text(), "the first step", 600)
        return self


TimedCommand = Callable[[], object]


def generate_signature_lines(megabytes: int, separator: str = "") -> str:
    table = (ROOT / "tests/diagnosis/signatures.tsv").read_text().splitlines()
    lines = [row.split("\t")[1] for row in table if "\t" in row]
    choose, parts, size = random.Random(megabytes).choice, [], 0
    while size < megabytes * 10**6:
        steps = "".join(separator.format(n=3 * len(parts) + k) for k in range(3))
        parts.append(f"[rank{len(parts) % 64}]: {choose(lines)}\n{steps}")
        size += len(parts[-1])
    return "".join(parts)


def diagnose_errors_only(project: Project, megabytes: int) -> TimedCommand:
    project.write("job.log", generate_signature_lines(megabytes))
    return lambda: project.cli("diagnose", "job.log")


def diagnose_errors_between_steps(project: Project, megabytes: int) -> TimedCommand:
    project.write("job.log", generate_signature_lines(megabytes, "step {n} loss 0.5\n"))
    return lambda: project.cli("diagnose", "job.log")


def diagnose_rank_logs(project: Project, files: int) -> TimedCommand:
    steps = "".join(f"epoch 1 step {n} loss 0.{n}\n" for n in range(1000))
    for n in range(files):
        project.write(f"logs/rank-{n}.log", steps + TRACEBACK.format(n=n))
    return lambda: project.cli("diagnose", "logs")


def doctor_script(project: Project, lines: int) -> TimedCommand:
    project.write("train.py", "".join(f"x{n} = dict(a={n}, b=[{n}, 2])\n" for n in range(lines)))
    return lambda: project.cli("doctor", "train.py", "--nproc-per-node=1", "--no-capabilities")


def render_profiles(project: Project, profiles: int) -> TimedCommand:
    rows = (f"  p{n}:\n    gpus: 8\n    time: 12h\n    partition: q{n}\n" for n in range(profiles))
    project.write("launchpad.yaml", "profiles:\n" + "".join(rows))
    return lambda: project.cli("render", "--on=slurm", "--profile=p7", "train.py")


def render_arguments(project: Project, argument_count: int) -> TimedCommand:
    arguments = [f"data.shard{n}=/data/part {n}" for n in range(argument_count)]
    return lambda: project.cli("render", "--on=slurm", "train.py", "--", *arguments)


def render_k8s_code(project: Project, files: int) -> TimedCommand:
    project.add_code(files)
    return lambda: project.cli("render", *K8S_OPTIONS, "train.py")


def submit_slurm_code(project: Project, files: int) -> TimedCommand:
    project.add_code(files)
    return lambda: project.cli("submit", "--on=slurm", "train.py")


def run_after_others(project: Project, runs: int) -> TimedCommand:
    project.add_runs(runs)
    return lambda: project.cli("run", "--no-standby", "train.py")


def wrap_output(project: Project, lines: int) -> TimedCommand:
    return lambda: project.cli("wrap", "--", "seq", str(lines))


def resume_long_record(project: Project, events: int) -> TimedCommand:
    project.write("train.py", "open('go')")
    project.cli("run", "--no-standby", "train.py", exit_code=1)
    warning = {"type": "warning", "time": time.time(), "attempt": 0, "topic": "straggler"}
    with next(project.path.glob(".launchpad/*/events.jsonl")).open("a") as file:
        file.write(f"{json.dumps(warning | {'ranks': [0], 'text': 'slow'})}\n" * events)
    project.write("go", "")
    return lambda: project.cli("resume")


def prepare_stacks(project: Project, ranks: int) -> TimedCommand:
    project.start_live_job(ranks)
    return lambda: project.cli("stacks")


def prepare_checkpoint(project: Project, ranks: int) -> TimedCommand:
    project.start_live_job(ranks)
    return lambda: project.cli("checkpoint")


def prepare_cancel(project: Project, ranks: int) -> TimedCommand:
    project.start_live_job(ranks)
    return lambda: project.cli("cancel")


def clean_many(project: Project, runs: int) -> TimedCommand:
    project.add_runs(runs)
    return lambda: project.cli("clean", "--older-than=0", "--yes")


def complete_run_id(project: Project, runs: int) -> TimedCommand:
    project.add_runs(runs).stdin = "launchpad logs "
    return lambda: project.cli("complete")


def complete_option(project: Project, _: int) -> TimedCommand:
    project.stdin = "launchpad submit train.py --"
    return lambda: project.cli("complete")


def prepare_without_input(*arguments: str) -> Callable[[Project, int], TimedCommand]:
    return lambda project, _: lambda: project.cli(*arguments)


# Each case has its setup function and its small input size, or 0 for a command that has no input.
CASES = {
    "--help": (prepare_without_input("--help"), 0),
    "schema": (prepare_without_input("schema"), 0),
    "completion": (prepare_without_input("completion", "bash"), 0),
    "Tab on an option": (complete_option, 0),
    "Tab on a run, by runs": (complete_run_id, 500),
    "clean, by runs": (clean_many, 200),
    "diagnose, by MB of nothing but errors": (diagnose_errors_only, 2),
    "diagnose, by MB of errors between steps": (diagnose_errors_between_steps, 2),
    "diagnose, by ranks' logs": (diagnose_rank_logs, 200),
    "doctor, by lines of script": (doctor_script, 2000),
    "render, by profiles": (render_profiles, 200),
    "render, by arguments": (render_arguments, 1000),
    "render --on k8s, by files": (render_k8s_code, 500),
    "submit --on slurm, by files": (submit_slurm_code, 500),
    "run, by earlier runs": (run_after_others, 500),
    "wrap, by lines of output": (wrap_output, 500_000),
    "resume, by events": (resume_long_record, 10_000),
    "stacks, by ranks": (prepare_stacks, 1),
    "checkpoint, by ranks": (prepare_checkpoint, 1),
    "cancel, by ranks": (prepare_cancel, 1),
}


def measure(prepare: Callable[[Project, int], TimedCommand], size: int) -> tuple[float, float]:
    """Return the command's wall time and CPU time, in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory, "project"))
        try:
            timed = prepare(project, size)
            usage_before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
            timed()
            seconds, usage_after = (
                time.perf_counter() - start,
                resource.getrusage(resource.RUSAGE_CHILDREN),
            )
            return (
                seconds,
                usage_after.ru_utime
                + usage_after.ru_stime
                - usage_before.ru_utime
                - usage_before.ru_stime,
            )
        finally:
            if prepare in (prepare_stacks, prepare_checkpoint):
                project.cli("cancel", "--now")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a substring of the cases to run")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name, (prepare, small_size) in CASES.items():
        if args.filter not in name:
            continue
        cells, times = [], []
        for size in (small_size, 10 * small_size) if small_size else (0,):
            rounds = [measure(prepare, size) for _ in range(args.rounds)]
            seconds, cpu_s = map(statistics.median, zip(*rounds, strict=True))
            times.append(seconds)
            cells.append(f"{size or '':>8} {seconds:6.2f} s ({cpu_s:5.2f} of CPU)")
        ratio = f"{times[1] / times[0]:5.1f}x" if small_size else ""
        print(f"{name:40}", *cells, ratio, flush=True)


if __name__ == "__main__":
    main()
