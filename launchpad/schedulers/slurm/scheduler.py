"""`SlurmScheduler`: renders, submits and looks up Slurm jobs."""

from contextlib import suppress
from pathlib import Path

from launchpad.errors import LaunchpadError
from launchpad.record.lookup import (
    DEFAULT_RUN_DIR,
    create_run,
    discard_run,
    get_index_directory,
    list_runs_in,
)
from launchpad.record.run_directory import Event, RunDirectory
from launchpad.schedulers.slurm import bad_nodes
from launchpad.schedulers.slurm.run_handle import SlurmRunHandle
lazy from launchpad.schedulers.slurm.batch_script import build_batch_script
lazy from launchpad.schedulers.slurm.options import SlurmOptions
lazy from launchpad.schedulers.slurm.submission import prepare_script, submit_script
lazy from launchpad.spec.job import JobSpec


class SlurmScheduler:
    def render(self, spec: JobSpec, options: SlurmOptions) -> str:
        return build_batch_script(spec, options, bad_nodes.list_bad_nodes()).text

    def submit(self, spec: JobSpec, options: SlurmOptions) -> SlurmRunHandle:
        script = prepare_script(spec, options)
        run = SlurmRunHandle(create_run(spec.run_dir))
        try:
            submit_script(run.job_record, spec, options, script)
        except BaseException:
            if not run.job_record.job_file.exists():
                discard_run(run.run_directory)
            raise
        return run

    def open_run(self, run_directory: RunDirectory, submitted: Event) -> SlurmRunHandle:
        return SlurmRunHandle(run_directory)

    def find_run(self, address: str) -> SlurmRunHandle:
        """Find the run `slurm:JOB_ID`."""
        for run_directory in list_runs_in(get_index_directory(), Path(DEFAULT_RUN_DIR)):
            with suppress(LaunchpadError):
                if (run := SlurmRunHandle(run_directory)).job_record.read_job().id == address:
                    return run
        raise LaunchpadError(f"cannot find a run for Slurm job {address}", fix="give the run's id")
