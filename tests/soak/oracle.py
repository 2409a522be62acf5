"""The invariants of a soak run, checked against the job's log, the run record and /proc."""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict, namedtuple
from pathlib import Path

from harness import plain_torchrun
from soak.environments import JOB_SCRIPT

LogEntry = namedtuple("LogEntry", "attempt_id rank event step detail")

MAX_RESTARTS = 3
MIN_RESTARTS_FOR_GROWTH_CHECK = 24
MAX_GROWTH_BYTES_PER_RESTART = 64 * 1024  # the history of saves and failures grows legitimately


def parse_attempt_number(attempt_id):
    return int(attempt_id.partition(":")[0])


class JobLog:
    """Reads the entries that scripts/job.py has logged."""

    def __init__(self, directory):
        self._path, self._entries, self._offset = directory / "log", [], 0
        self._path.touch()
        self._path.chmod(0o666)

    def read_entries(self, event=None, attempt_id=None):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file.read().split(b"\n")[:-1]:
                self._entries.append(LogEntry(*json.loads(line)))
                self._offset += len(line) + 1
        return [
            entry
            for entry in self._entries
            if event in (None, entry.event) and attempt_id in (None, entry.attempt_id)
        ]


def compute_reference_digests(steps, python=sys.executable):
    """Return the digest of the job's state at each step, under plain torchrun."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        log = JobLog(directory)
        (directory / "out").mkdir()
        command = {
            "attempt_id": "any",
            "id": 0,
            "until": steps,
            "finish": True,
            "injection_point": None,
        }
        (directory / "command").write_text(json.dumps(command))
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        plain_torchrun(
            JOB_SCRIPT, directory, "never", cwd=directory, env=env, python=python, timeout_s=600
        )
        return {
            entry.step: entry.detail
            for entry in log.read_entries()
            if entry.event in ("started", "stepped")
        }


def check_log(entries, digests):
    saved, starts, newest = 0, defaultdict(set), None
    for entry in entries:
        if entry.event in ("started", "stepped", "finished"):
            assert entry.detail == digests[entry.step], f"{entry} differs from the reference run"
        if entry.event == "started":
            assert entry.step >= saved or starts[entry.attempt_id], (
                f"step {saved} was lost: {entry}"
            )
            starts[entry.attempt_id].add(entry.step)
            assert len(starts[entry.attempt_id]) == 1, (
                f"the ranks resumed from {starts[entry.attempt_id]}"
            )
            newest = entry.attempt_id
        elif entry.event in ("stepped", "saving", "saved"):
            assert entry.attempt_id == newest, f"{entry} came after attempt {newest} had started"
            saved = entry.step if entry.event == "saved" else saved


class ExpectedCauses:
    """The causes and ranks that each attempt's record may show."""

    def __init__(self):
        self._allowed = defaultdict(list)
        self._certain = set()

    def expect(self, attempt, cause, *ranks, is_certain=True):
        """Accept `cause` with any one of the rank lists in `ranks`."""
        self._allowed[attempt] += [(cause, item) for item in ranks]
        self._certain |= {attempt} if is_certain else set()

    def check(self, attempts):
        recorded = {item["number"]: (item["cause"], item["ranks"]) for item in attempts}
        assert list(recorded) == list(range(len(attempts))), f"attempts {list(recorded)}"
        for attempt_number, actual in recorded.items():
            allowed = self._allowed[attempt_number] + [(None, [])] * (
                attempt_number not in self._certain
            )
            assert actual in allowed, (
                f"attempt {attempt_number} is recorded as {actual}, not as {allowed}"
            )


def check_stop(report, entries, since, is_disk_full):
    """Check that the stop reason is documented and true. `since` is the last resumed attempt."""
    best, progressed = 0, set()
    for entry in entries:
        if entry.event == "saved" and entry.step > best:
            progressed.add(parse_attempt_number(entry.attempt_id))
        best = max(best, entry.step if entry.event in ("saved", "started") else 0)
    causes = [item["cause"] for item in report["attempts"][max(progressed | {since}) :]]
    counted = [cause for cause in causes if cause not in ("node-lost", "preempted")]
    last = causes[-1] if causes else None
    conditions = {
        "disk-full would happen again": last == "disk-full",
        f"{last} happened again": counted.count(last) > 1,
        "No space left on device; its backup is": is_disk_full,
        "gained no new checkpoint": len(counted) > MAX_RESTARTS,
        "before its first training step": not any(entry.event == "stepped" for entry in entries),
    }
    is_true = any(
        holds and reason_text in report["reason"] for reason_text, holds in conditions.items()
    )
    assert report["state"] == "failed" and is_true, f"it stopped: {report['reason']}; {causes}"


class ResourceUsage:
    """Samples each supervisor when an attempt's ranks start, before it has a standby."""

    def __init__(self):
        self.files, self.threads, self.bytes = (defaultdict(list) for _ in range(3))

    def is_within_bounds(self, supervisor):
        """Later attempts reuse the first one's resources, and must release their own."""
        files, threads = self.files[supervisor], self.threads[supervisor]
        return len(files) < 4 or (
            supervisor.num_fds() <= max(files[:4]) and supervisor.num_threads() <= max(threads[:4])
        )

    def describe(self, supervisor):
        files = sorted(map(os.readlink, Path(f"/proc/{supervisor.pid}/fd").iterdir()))
        return (
            f"{len(files)} files after {self.files[supervisor]}, {supervisor.num_threads()} "
            f"threads after {self.threads[supervisor]}\n{files}\n{supervisor.net_connections()}"
        )

    def record_sample(self, supervisor):
        memory = supervisor.memory_info()
        self.files[supervisor].append(supervisor.num_fds())
        self.threads[supervisor].append(supervisor.num_threads())
        self.bytes[supervisor].append(memory.rss - memory.shared)

    def get_longest_lived(self):
        return max(self.bytes, key=lambda supervisor: len(self.bytes[supervisor]))

    def compute_growth(self, supervisor):
        """Return the memory growth in bytes per restart, as the median slope over four restarts."""
        sizes = self.bytes[supervisor][4:]
        return statistics.median((b - a) / 4 for a, b in zip(sizes, sizes[4:], strict=False))

    def check(self):
        for supervisor, sizes in self.bytes.items():
            if len(sizes) >= MIN_RESTARTS_FOR_GROWTH_CHECK:
                assert self.compute_growth(supervisor) <= MAX_GROWTH_BYTES_PER_RESTART, (
                    f"memory grew: {sizes}"
                )
