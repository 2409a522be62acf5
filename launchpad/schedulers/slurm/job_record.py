"""`SlurmJobRecord`: the files and events in a run directory that identify its Slurm job."""

from dataclasses import dataclass

from launchpad.record.run_directory import Event, RunDirectory


@dataclass(frozen=True)
class SlurmJob:
    id: str | None
    cluster: str | None = None
    restart_count: int | None = None  # of the last job instance that started a supervisor
    node_list: str = ""
    submission: Event | None = None  # None unless `launchpad submit` created the job


class SlurmJobRecord:
    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.script_file = run_directory.path / "job.sbatch"
        self.output_file = run_directory.path / "slurm.out"
        self.job_file = run_directory.path / "slurm-job"

    def read_job(self) -> SlurmJob:
        job = SlurmJob(None)
        for event in self.run_directory.read_events(with_key="scheduler"):
            if event.get("scheduler") != "slurm":
                continue
            if "job" in event:
                restart_count, node_list = event.get("turn"), event.get("on", "")
                job = SlurmJob(event["job"], job.cluster, restart_count, node_list, job.submission)
                continue
            try:
                job_id, _, cluster = self.job_file.read_text().partition(";")
            except OSError:
                job_id = cluster = ""
            job = SlurmJob(job_id or None, cluster or None, submission=event)
        return job
