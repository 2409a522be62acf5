"""Records a submission in the run's event log, for all schedulers."""

from launchpad import __version__
from launchpad.record.run_directory import FORMAT, RunDirectory
lazy from launchpad.record.writer import RunWriter
lazy from launchpad.redaction import format_command
lazy from launchpad.spec.job import JobSpec
lazy from launchpad.spec.load import dump_redacted
lazy from launchpad.spec.scheduler_options import SchedulerOptions


def record_submission(
    run_directory: RunDirectory,
    scheduler: str,
    spec: JobSpec,
    options: SchedulerOptions | None,
    **extra_fields: object,
) -> None:
    """Write the `submitted` event. Call this before the job starts: the log has a single writer."""
    writer = RunWriter(run_directory)
    writer.record(
        "submitted",
        format=FORMAT,
        version=__version__,
        scheduler=scheduler,
        command=format_command([*(["-m"] if spec.module else []), spec.script, *spec.args]),
        spec=dump_redacted(spec),
        options=options and dump_redacted(options),
        **extra_fields,
    )
    writer.close()
