"""Times the read-only commands on the record of a simulated long run that is still live.

python benchmarks/records.py [--days 30] [--attempts 100] [--ranks 1000]

The job steps every 2 s and saves every 5 minutes. Rank 0 logs each step, rank 1 draws a progress
bar, rank 2 logs each step in colour, and the others log every tenth step. Each figure is the
median of five runs of the command.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launchpad.diagnosis.result import Diagnosis
from launchpad.record.log_index import format_entry, get_index_name
from launchpad.record.memory_history import MemoryHistory
from launchpad.record.run_directory import FORMAT, JOURNAL_EVENT, RunDirectory
from launchpad.record.writer import RunWriter

STEP_S, SAVE_S, STEPS_PER_SAVE = 2.0, 12.0, 150
GB = 2**30
CAUSES = ("killed", "rank-stalled", "gpu-oom", "preempted", "node-lost", "user-error")
TRACEBACK = (
    "Traceback (most recent call last):\n"
    + '  File "/project/train.py", line 88, in <module>\n    loss = model(batch)\n'
    + '  File "/env/lib/python3.11/site-packages/torch/nn/modules/module.py", line 1750, in _call\n'
    "    return forward_call(*args, **kwargs)\n" * 30 + "RuntimeError: a simulated fault"
)
LINES = {
    0: "2031-03-04 05:06:07 INFO step {0} loss 2.3456 lr 3.0e-04 grad_norm 0.87 tokens/s 412345\n",
    1: "\rtrain:  42%|████▏     | {0}/999999 [10:11:12<13:14:15,  2.00s/it, loss=2.3456]",
    2: "\x1b[32m2031-03-04 05:06:07\x1b[0m | \x1b[1mINFO\x1b[0m | step {0} loss 2.3456 lr 3e-4\n",
}


class Simulation:
    def __init__(self, path: Path, days: float, attempts: int, ranks: int) -> None:
        self.run_directory, self.ranks = RunDirectory(path), ranks
        self.random, self.attempt, self.step = random.Random(1), None, 0
        self.now = time.time() - days * 86400
        self.events: list[dict] = []
        self.journal: list[dict] = []
        self.memory = self.simulate_memory()
        weights = [self.random.expovariate(1) + 0.05 for _ in range(attempts)]
        self.lengths_s = [days * 86400 * weight / sum(weights) for weight in weights]

    def record(self, type: str, **fields: object) -> None:
        event = {"type": type, "time": round(self.now, 3), "attempt": self.attempt, **fields}
        (self.journal if type == JOURNAL_EVENT else self.events).append(event)

    def write(self, with_logs: bool) -> RunWriter:
        """The run is live for as long as the writer is open."""
        self.start_supervisor("run-started")
        ends_at = self.now
        for attempt_number, length_s in enumerate(self.lengths_s):
            self.attempt = attempt_number
            self.run_directory.get_attempt_directory(attempt_number).mkdir(parents=True)
            ends_at += length_s
            steps = self.run_attempt(ends_at, is_last=attempt_number == len(self.lengths_s) - 1)
            if with_logs:
                self.write_logs(steps)
        assert self.now < time.time(), "too many attempts for so few days"
        for log, events in (("checkpoints.jsonl", self.journal), ("events.jsonl", self.events)):
            with (self.run_directory.path / log).open("w") as file:
                file.writelines(json.dumps(event) + "\n" for event in events)
        writer = RunWriter(self.run_directory)
        writer.write_live_status(
            attempt=self.attempt, **build_live_status(self.ranks, self.steps, self.progress)
        )
        return writer

    def start_supervisor(self, type: str) -> None:
        process_fields = {
            "host": "node-0",
            "pid": 1,
            "python": "python",
            "spec": {},
            "by_hand": False,
        }
        self.record(type, format=FORMAT, command="train.py --config 70b.yaml", **process_fields)
        check = {"id": "shm", "status": "ok", "message": "/dev/shm has 500 GB free"}
        self.record("checks", findings=[check] * 17)

    def run_attempt(self, ends_at: float, is_last: bool) -> int:
        path, started_at = f"/project/out/step-{self.step}" if self.step else None, self.now
        hosts = [f"node-{node}" for node in range(self.ranks // 8)]
        resumed = {"resumed_from": path, "resumed_step": self.step or None}
        self.record(
            "attempt-started", from_standby=True, world_size=self.ranks, hosts=hosts, **resumed
        )
        self.record("ranks-started", pids=list(range(100_000, 100_000 + self.ranks)))
        self.now += 60
        if path:
            self.record("checkpoint-resumed", path=path, step=self.step)
        self.record("first-step")
        self.record("standby", state="ready", reason=None)
        saves = 0
        while self.now + STEPS_PER_SAVE * STEP_S + SAVE_S < ends_at - 1000:
            saves += 1
            self.save()
        unsaved = self.random.randrange(STEPS_PER_SAVE)
        self.now += unsaved * STEP_S
        self.steps = saves * STEPS_PER_SAVE + unsaved + 1
        self.progress = {"worked": self.now, "steps": self.steps, "saving_s": saves * SAVE_S}
        self.write_memory(started_at)
        if not is_last:
            self.fail(unsaved, ends_at)
        return self.steps

    def save(self) -> None:
        self.now += STEPS_PER_SAVE * STEP_S + SAVE_S
        self.step += STEPS_PER_SAVE
        path = f"/project/out/step-{self.step}"
        common_fields = {"at": self.now, "rank": 0, "save": self.step, "path": path}
        result_fields = {"files": {f"{path}/model.pt": "17260000000-zcb0f4bfd"}, "succeeded": True}
        for what in ("begin", "kept", "staging", "end", "trained"):
            self.record(JOURNAL_EVENT, entry={"what": what, **common_fields, **result_fields})
        self.record("checkpoint", path=path, step=self.step, seconds=SAVE_S)

    def fail(self, unsaved: int, ends_at: float) -> None:
        cause, rank = self.random.choice(CAUSES), self.random.randrange(self.ranks)
        others = [other for other in range(self.ranks) if other != rank]
        self.now += 0.5
        if cause == "rank-stalled":
            self.now += 240
            text, file = (
                f"rank {rank} is idle",
                self.run_directory.get_attempt_directory(self.attempt) / "stacks-0.txt",
            )
            self.record("stall", cause=cause, ranks=[rank], text=text, stacks=str(file))
            file.with_suffix(".json").write_text(json.dumps(build_stacks(rank, others)))
        self.record("progress", **self.progress, until=self.progress["worked"], noticed=self.now)
        diagnosis = Diagnosis(cause, (rank,), summary="a simulated fault", place="train.py:88")
        details = {"followers": others, "traceback": TRACEBACK, "fix": "Do as it says. " * 10}
        counts = {"steps": self.steps, "steps_lost": unsaved, "peak_ram_bytes": 30 * GB}
        self.record("attempt-ended", diagnosis=diagnosis.to_json() | details, **counts)
        self.record("decision", action="restart", reason="it has made progress", failure={})
        if cause in ("preempted", "node-lost"):
            self.record("run-ended", state="queued", reason=cause)
            self.now = max(ends_at - 30, self.now)
            self.start_supervisor("run-resumed")

    def simulate_memory(self) -> dict:
        """Return one memory history, which all attempts share. One rank leaks."""
        history = MemoryHistory()
        sizes = [int(self.random.gauss(12, 0.4) * GB) for _ in range(self.ranks)]
        for at in range(96):
            leak = {self.ranks * 2 // 3: sizes[0] + at * GB // 8}
            history.add(at, dict(enumerate(sizes)) | leak)
        return history.to_json()

    def write_memory(self, started_at: float) -> None:
        times = [round(started_at + (self.now - started_at) * n / 96, 1) for n in range(96)]
        histories = dict.fromkeys(("ram", "gpu"), self.memory | {"times": times})
        self.run_directory.get_memory_file(self.attempt).write_text(json.dumps(histories))

    def write_logs(self, steps: int) -> None:
        get_rank_log = self.run_directory.get_rank_log
        for rank, line in LINES.items():
            get_rank_log(self.attempt, rank).write_text("".join(map(line.format, range(steps))))
        get_rank_log(self.attempt, 3).write_text("".join(map(LINES[0].format, range(0, steps, 10))))
        for rank in range(4, self.ranks):  # hard links, because copies would fill the disk
            os.link(get_rank_log(self.attempt, 3), get_rank_log(self.attempt, rank))
        # The index lists only rank 0's output: no timed command reads the console of all ranks.
        console_log = self.run_directory.get_console_log(self.attempt)
        console_log.touch()
        entry = format_entry("rank-0", 1, 0, get_rank_log(self.attempt, 0).stat().st_size)
        console_log.with_name(get_index_name(console_log.name)).write_bytes(entry)


def build_live_status(ranks: int, steps: int, progress: dict) -> dict:
    """All ranks wait for one late rank, and another rank uses excessive RAM."""
    late_rank, large_rank = ranks * 3 // 4, ranks * 2 // 3
    gpu = {"percent": 100, "used_bytes": 61 * GB, "total_bytes": 80 * GB}
    common_status = {"state": "sleeping", "steps": steps, "steps_per_s": 0.0, "ram_bytes": 12 * GB}
    waiting_status = {
        "where": "train_step",
        "place": "train.py:88",
        "waiting": True,
        "waiting_share": 0.9,
    }
    rank_statuses = [
        {
            "pid": 1,
            "rank": rank,
            "gpu": gpu,
            "waits_in": "all_reduce #1042",
            **common_status,
            **waiting_status,
        }
        for rank in range(ranks)
    ]
    del rank_statuses[late_rank]["waits_in"]
    rank_statuses[late_rank].update(
        where="load_shard", place="data/reader.py:31", waiting=False, idle=True
    )
    rank_statuses[late_rank].update(waiting_share=0.1, gpu=gpu | {"percent": 0})
    rank_statuses[large_rank].update(ram_bytes=24 * GB)
    text = (
        f"ranks 0-{late_rank - 1}, {late_rank + 1}-{ranks - 1} "
        "wait in all_reduce #1042 at train.py:88; "
        f"rank {late_rank} has not entered it, and is idle in load_shard at data/reader.py:31"
    )
    pause = {"text": text, "suspects": [late_rank]}
    return {
        "progress": progress,
        "stall": text,
        "pause": pause,
        "ranks": rank_statuses,
        "silent_nodes": [],
    }


def build_stacks(late_rank: int, others: list[int]) -> dict:
    outer = [["main", "train.py:120", True], ["<module>", "train.py:131", True]]
    torch = [[f"call_{n}", f"torch/nn/modules/module.py:{n}", False] for n in range(20)]
    waiting = [["all_reduce", "torch/distributed/distributed_c10d.py:2810", False], *torch]
    stack_groups = [([late_rank], [["load_shard", "data/reader.py:31", True]])] + [
        (others[n::60], [*waiting, ["layer", f"model.py:{n}", True], ["step", "train.py:88", True]])
        for n in range(min(60, len(others)))
    ]
    return {
        "summary": "",
        "notes": [],
        "suspects": [late_rank],
        "stacks": [
            {"of": "rank", "ranks": group_ranks, "frames": inner + outer}
            for group_ranks, inner in stack_groups
        ],
        "stacks_left_out": 0,
    }


def measure_command(*arguments: str) -> tuple[float, float]:
    """Return the command's median wall time and its mean CPU time, in seconds."""
    times, cpu_s = [], sum(os.times()[2:4])
    for _ in range(5):
        started_at = time.perf_counter()
        command = [Path(sys.executable).with_name("launchpad"), *arguments]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - started_at)
    return statistics.median(times), (sum(os.times()[2:4]) - cpu_s) / len(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=30)
    parser.add_argument("--attempts", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run, page = Path(directory, "run"), Path(directory, "page.html")
        writer = Simulation(run, **vars(args)).write(with_logs=True)
        help_s, _ = measure_command("--help")
        for arguments in (
            *("status", "top", "report", "report --json", f"report --html={page}"),
            *("logs --rank=7", "logs --rank=0", "logs --rank=1", "logs --rank=2"),
            "logs --rank=0 -n50",
        ):
            wall_s, cpu_s = measure_command(*arguments.split(), str(run))
            figures = f"{wall_s:.2f} s, {wall_s / help_s:.1f}x --help, {cpu_s:.2f} s of CPU"
            print(f"{arguments.replace(directory, ''):<28}{figures}")
        writer.close()
        for name in ("*.jsonl", "*/memory.json", *(f"*/rank-{rank}.log" for rank in (7, 0, 1, 2))):
            print(f"{name:<28}{sum(path.stat().st_size for path in run.glob(name)) / 1e6:.1f} MB")
        print(f"{'the page':<28}{page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
