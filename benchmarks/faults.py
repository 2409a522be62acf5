"""The same job and the same seeded faults under launchpad, torchrun and ft_launcher.

python benchmarks/faults.py [--ft-launcher PATH] [--faults crashes] [--seeds 1] [--draw]

Each result is added to a JSON Lines file, where it replaces any for the same launcher, fault and
seed. The table and the chart are made from that file. docs/benchmarks.md has the method.
"""

import argparse
import contextlib
import json
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest
from faults_chart import draw_chart
from faults_plan import CRASHES, HANGS, PAUSE_S, PAUSES, RANK_COUNT, TITLES, Fault, Run, plan_runs
from faults_score import Score, get_outcome, score_fault
from faults_tables import Results, format_tables
from launchers import BIN, LAUNCHERS, parse_blamed_ranks
from running_job import JobEvent, RunningJob, interrupt_event, start_job, wait_until

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from harness import memory_cgroup

GROUPS = {"crashes": CRASHES, "hangs": HANGS, "pauses": PAUSES}
CGROUP_MB = 4096  # enough for the job and a standby
BYTES_PER_WAIT = 3 * 2**29


class FaultBenchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self._results, self._ft_launcher, self._cap_s = args.results, args.ft_launcher, args.cap
        self._job_arguments = [f"--also-import={module}" for module in args.also_import]
        self._cpu_lock = threading.Lock()  # an idle wait releases it once its fault has fired

    def run_all(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if not run.is_idle_wait:
                self._run(run)
        worker_count = max(psutil.virtual_memory().available // BYTES_PER_WAIT, 1)
        with ThreadPoolExecutor(worker_count) as pool:
            try:
                list(pool.map(self._run, [run for run in runs if run.is_idle_wait]))
            finally:
                interrupt_event.set()

    def _run(self, run: Run) -> None:
        launcher, faults = run.launcher, list(run.faults)
        path = self._ft_launcher if launcher.program == "ft_launcher" else None
        while faults:  # a job that does not recover is relaunched for the remaining faults
            with contextlib.ExitStack() as cpu_lock_scope, contextlib.ExitStack() as stack:
                cpu_lock_scope.enter_context(self._cpu_lock)
                needs_cgroup = any(fault.kind == "oom" for fault in faults)
                command_prefix = (
                    stack.enter_context(memory_cgroup(CGROUP_MB)) if needs_cgroup else ()
                )
                run_fields = {"launcher": launcher.name, "version": launcher.get_version(path)}
                job = stack.enter_context(
                    start_job(
                        launcher.name,
                        RANK_COUNT,
                        *self._job_arguments,
                        path=path,
                        command_prefix=command_prefix,
                    )
                )
                run_fields["launch_s"] = job.wait_for_first_step()
                self._prepare(job, run, faults)
                self._inject_faults(
                    job,
                    faults,
                    run_fields,
                    on_fault=cpu_lock_scope.close if run.is_idle_wait else lambda: None,
                )

    def _prepare(self, job: RunningJob, run: Run, faults: list[Fault]) -> None:
        job.wait_for_save()
        if faults[0].kind == "early-kill":
            return
        wait_for_steady_state(job)
        if not run.launcher.is_peer and any(item.kind in ("stuck", *PAUSES) for item in faults):
            # launchpad terminates a suspected hang only after the script has resumed once.
            self._inject_fault(job, replace(faults[0], kind="kill", offset=1))

    def _inject_faults(
        self,
        job: RunningJob,
        faults: list[Fault],
        run_fields: dict[str, object],
        on_fault: Callable[[], None],
    ) -> None:
        """Pop and inject `faults` until none is left or the job does not recover."""
        while faults:
            fault = faults.pop(0)
            # The memory of a standby that is still importing would be underestimated.
            memory = None if fault.kind == "early-kill" else job.measure_memory_bytes()
            result, output = self._inject_fault(job, fault, on_fault)
            measurements = {"blamed": parse_blamed_ranks(output), "memory_bytes": memory}
            self._record(run_fields | asdict(fault) | asdict(result) | measurements)
            run_fields = run_fields | {"launch_s": None}
            if result.outcome in ("capped", "job-lost"):
                name = f"{run_fields['launcher']}-{fault.kind}-{fault.seed}.log"
                self._results.with_name(name).write_text(output)
                return

    def _inject_fault(
        self, job: RunningJob, fault: Fault, on_fault: Callable[[], None] = lambda: None
    ) -> tuple[Score, str]:
        """Return the score, and the output between the fault and its outcome."""
        before, output_offset = list(job.read_events()), len(job.output)

        def read_new_events() -> list[JobEvent]:
            return job.read_events()[len(before) :]

        pause_s = PAUSE_S.get(fault.kind, 0)
        job.inject_fault(fault.kind, fault.rank, fault.offset, pause_s)
        wait_until(lambda: any(event.kind == "fault" for event in read_new_events()), "the fault")
        on_fault()
        with contextlib.suppress(TimeoutError):
            timeout_s = pause_s + self._cap_s
            wait_until(
                lambda: get_outcome(before, read_new_events()) or job.has_ended,
                "an outcome",
                timeout_s,
            )
        if get_outcome(before, read_new_events()) == "restarted":
            wait_for_steady_state(job)
        score = score_fault(before, read_new_events(), self._cap_s, job.has_ended)
        return score, job.output[output_offset:]

    def _record(self, row: dict[str, object]) -> None:
        rounded = {key: round(v, 4) if isinstance(v, float) else v for key, v in row.items()}
        with self._results.open("a") as file:
            print(json.dumps(rounded), file=file)
        lost = f", {row['lost_s']:.2f} s" if row["lost_s"] else ""
        print(f"{row['launcher']}, {row['kind']}: {row['outcome']}{lost}", file=sys.stderr)


def wait_for_steady_state(job: RunningJob) -> None:
    job.wait_for_standby()
    job.wait_for_save()


def has_cgroup() -> bool:
    try:
        with memory_cgroup(CGROUP_MB):
            return True
    except pytest.skip.Exception as reason:
        print(f"skipping the fault `oom`, which {reason}", file=sys.stderr)
        return False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--launchers", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS), metavar="NAME",
        help=", ".join(LAUNCHERS))  # fmt: skip
    add("--faults", nargs="+", choices=[*GROUPS, *TITLES], default=list(GROUPS), metavar="NAME",
        help=", ".join([*GROUPS, *TITLES]))  # fmt: skip
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="a round for each (1 2 3)")
    add("--cap", type=float, default=2000, help="seconds to wait for a recovery (2000)")
    add("--ft-launcher", default="ft_launcher", help="its executable, if that is not on PATH")
    add("--results", type=Path, default=Path("out/faults.jsonl"), help="(out/faults.jsonl)")
    add("--also-import", nargs="+", default=[], metavar="MODULE", help="adds imports to the job")
    add("--draw", action="store_true", help="run nothing; only generate the table and the chart")
    args = parser.parse_args()
    executable = shutil.which(args.ft_launcher, path=BIN) or shutil.which(args.ft_launcher)
    if not executable and args.ft_launcher != "ft_launcher":
        parser.error(
            f"{args.ft_launcher} is not an executable; pass the ft_launcher in a venv's bin/"
        )
    if args.draw and not args.results.exists():
        parser.error(f"there are no results in {args.results}; pass a file with --results")
    args.ft_launcher = executable and Path(executable).absolute()
    return args


def measure(args: argparse.Namespace) -> None:
    launchers = [LAUNCHERS[name] for name in args.launchers]
    if not args.ft_launcher and any(item.program == "ft_launcher" for item in launchers):
        print(
            "skipping ft_launcher: install nvidia-resiliency-ext, and pass --ft-launcher PATH",
            file=sys.stderr,
        )
        launchers = [item for item in launchers if item.program != "ft_launcher"]
    kinds = {kind for name in args.faults for kind in GROUPS.get(name, [name])}
    if "oom" in kinds and not has_cgroup():
        kinds.remove("oom")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    FaultBenchmark(args).run_all(plan_runs(launchers, kinds, args.seeds))


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are killed
    try:
        if not args.draw:
            measure(args)
    except KeyboardInterrupt:
        sys.exit(f"interrupted; the results so far are in {args.results}")
    results, chart = Results(args.results), args.results.with_suffix(".png")
    print(format_tables(results))
    if results.list_kinds(CRASHES | HANGS):
        draw_chart(results, chart)
        print(f"\nThe chart is in {chart}.", file=sys.stderr)


if __name__ == "__main__":
    main()
