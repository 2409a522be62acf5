"""Measures the overhead of supervision on a healthy job.

python benchmarks/overhead.py [--turns 60]

A machine's speed drifts by more than 1%, so both jobs exist concurrently and alternate in turns of
about 1.5 s, during which all processes of the other job are stopped.
"""

import argparse
import statistics
import time

from running_job import RunningJob, start_job

NO_SAVES = f"--save-every={10**9}"  # checkpoints_speed.py times those


def measure_turn(job: RunningJob) -> float:
    processes = job.list_processes()
    for process in processes:
        process.resume()
    time.sleep(0.2)
    step_s = job.measure_step_s(1.5)
    for process in processes:
        process.suspend()
    return step_s


def measure_step_time(rank_count: int, turns: int, *job_arguments: str) -> None:
    with (
        start_job("launchpad", rank_count, *job_arguments) as launchpad_job,
        start_job("torchrun", rank_count, *job_arguments) as torchrun_job,
    ):
        launchpad_job.wait_for_standby()
        torchrun_job.wait_for_first_step()
        for process in (*launchpad_job.list_processes(), *torchrun_job.list_processes()):
            process.suspend()
        pairs = [(measure_turn(launchpad_job), measure_turn(torchrun_job)) for _ in range(turns)]
    ratios = [launchpad_s / torchrun_s for launchpad_s, torchrun_s in pairs]
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"{rank_count} ranks, "
        f"{statistics.median(torchrun_s for _, torchrun_s in pairs) * 1000:.0f} ms steps: "
        f"{statistics.mean(ratios):.3f} +- {error:.3f} of torchrun's "
        "step time (target: 1.01 or less)",
        flush=True,
    )


def measure_supervisor_load(seconds: float) -> None:
    with start_job("launchpad", 8, "--size=16", "--sleep=0.05", NO_SAVES) as job:
        job.wait_for_standby()
        for part in ("first", "last"):
            before = sum(job.process.cpu_times()[:4])
            time.sleep(seconds / 2)
            share = (sum(job.process.cpu_times()[:4]) - before) / (seconds / 2)
            print(
                f"supervisor of 8 ranks, {part} {seconds / 2:.0f} s: {share:.1%} of a core, "
                f"{job.process.memory_info().rss / 2**20:.1f} MB, {job.process.num_fds()} files "
                "(target: 2%, 100 MB, flat)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=60)
    turns = parser.parse_args().turns
    for rank_count in (2, 4):
        measure_step_time(rank_count, turns, "--size=32", "--sleep=0.008", NO_SAVES)
    measure_supervisor_load(2 * turns)


if __name__ == "__main__":
    main()
