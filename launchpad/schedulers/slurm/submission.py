"""Submits a run's batch script with sbatch, for `launchpad submit` and `launchpad resume`."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

from launchpad.errors import LaunchpadError
from launchpad.record.commands import format_resume_command
from launchpad.schedulers.slurm import bad_nodes
from launchpad.schedulers.slurm.client import (
    SlurmClient,
    SlurmError,
    SlurmNotFoundError,
    run_slurm_command,
)
from launchpad.schedulers.slurm.job_record import SlurmJobRecord
from launchpad.text import strip_control_codes
lazy from launchpad.code_snapshot.submission import snapshot_for_submission
lazy from launchpad.record.writer import write_private
lazy from launchpad.schedulers.slurm.batch_script import (
    BatchScript,
    build_batch_script,
    escape_output_path,
)
lazy from launchpad.schedulers.slurm.options import SlurmOptions
lazy from launchpad.schedulers.submission import record_submission
lazy from launchpad.spec.job import JobSpec

_SBATCH_TIMEOUT_S = 180  # sbatch retries while the controller is busy
# These variables override an #SBATCH line, so each is removed if the script has that directive.
_OVERRIDING_VARIABLES = {
    **{name: f"SBATCH_{name.upper()}" for name in ("account", "partition", "qos", "constraint")},
    "job-name": "SBATCH_JOB_NAME",
    "time": "SBATCH_TIMELIMIT",
    "mem": "SBATCH_MEM_PER_NODE",
    "gpus-per-node": "SBATCH_GPUS_PER_NODE",
    "open-mode": "SBATCH_OPEN_MODE",
    "requeue": "SBATCH_NO_REQUEUE",
    "no-requeue": "SBATCH_REQUEUE",
}
_FILTERED_VARIABLE = re.compile(
    r"SBATCH_(ARRAY_INX|NO_KILL|WAIT)|"
    r"LAUNCHPAD_(RUN|NOTIFY|SLURM_RELAY|CODE_SNAPSHOT|HIDDEN_\d+)"
    # When submitting from inside a job, srun would read that job's variables as options.
    r"|SLURMD_NODENAME|SLURM_(?!CONF|CLUSTERS|JWT|MPI_TYPE|TIME_FORMAT)\w+"
)


def prepare_script(spec: JobSpec, options: SlurmOptions) -> BatchScript:
    """Validate the job and build its batch script, without writing any file."""
    skips_script_check = spec.module or spec.no_python or options.container or options.apptainer
    if not skips_script_check and not os.path.exists(spec.cwd / spec.script):
        raise LaunchpadError(f"there is no script {spec.script!r}", fix="check its path")
    script = build_batch_script(spec, options)
    if excluded_nodes := _select_nodes_to_exclude(spec, options, script):
        store_path = bad_nodes.format_store_path()
        _log(f"excluding {', '.join(excluded_nodes)} after hardware faults (see {store_path})")
        return build_batch_script(spec, options, excluded_nodes)
    return script


def submit_script(
    job_record: SlurmJobRecord, spec: JobSpec, options: SlurmOptions, script: BatchScript
) -> None:
    run_directory = job_record.run_directory
    code = snapshot_for_submission(spec, run_directory)
    job_record.job_file.unlink(missing_ok=True)
    if not write_private(job_record.script_file, os.fsencode(script.text)):
        raise LaunchpadError(f"cannot write to {run_directory.path}", fix="free some space there")
    # Record the setup lines unredacted: they were checked for secrets, but may refer to one.
    record_submission(run_directory, "slurm", spec, options, setup=options.setup, code=code.event)
    job_id = _run_sbatch(job_record, script)
    if not write_private(job_record.job_file, job_id.encode()):
        _log(f"warning: {run_directory.path} is full, so the job ID was not recorded")
    job = job_record.read_job()
    _log(f"run {run_directory.id} is Slurm job {job_id}")
    for message in code.messages:
        _log(message)
    if options.requeue and job.id:
        with suppress(SlurmError):
            if not SlurmClient(os.environ, job.cluster).get_job_info(job.id, 5).may_requeue:
                _log(
                    "warning: this cluster does not let the job be requeued; after its time "
                    "limit, preemption or a dead node, "
                    f"run `{format_resume_command(run_directory, spec.args)}`"
                )


def _select_nodes_to_exclude(
    spec: JobSpec, options: SlurmOptions, script: BatchScript
) -> list[str]:
    """Return the known bad nodes. sbatch rejects unknown names, such as another cluster's."""
    if not (recorded_nodes := bad_nodes.list_bad_nodes()):
        return []
    client = SlurmClient(os.environ, script.directives.get("clusters"))
    partition = script.directives.get("partition") or os.environ.get("SBATCH_PARTITION", "")
    try:
        excluded = client.expand_node_list(options.exclude or "")
        return bad_nodes.select_excludable_nodes(
            recorded_nodes, client.list_nodes(), partition, excluded, spec.nodes
        )
    except SlurmError:
        return []


def _run_sbatch(job_record: SlurmJobRecord, script: BatchScript) -> str:
    env = _build_sbatch_env(os.environ, script)
    command = ["sbatch", "--parsable"]
    if "output" not in script.directives:
        command.append(f"--output={escape_output_path(job_record.output_file)}")
    exported = env.get("SBATCH_EXPORT") or script.directives.get("export") or "ALL"
    if script.secrets and "ALL" not in (names := exported.split(",")):
        exported_names = [name for name in names if name.upper() not in ("NONE", "NIL")]
        command.append(f"--export={','.join([*exported_names, *script.secrets])}")
    command += [str(job_record.script_file), str(job_record.run_directory.path)]
    try:
        output = run_slurm_command(command, env, _SBATCH_TIMEOUT_S)
    except SlurmNotFoundError:
        raise
    except SlurmError as error:
        may_be_queued = re.search(r"timed out", str(error))
        raise LaunchpadError(
            f"sbatch did not submit the job: {str(error).replace('sbatch: error: ', '')}",
            fix="try again; if the first job appears in `squeue --me`, cancel it with scancel"
            if may_be_queued
            else "compare `launchpad render` with `sinfo -o '%P %l %c %m %G'` and the site's rules",
        ) from None
    if not (job_ids := re.findall(r"(?m)^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", output)):
        raise LaunchpadError(f"sbatch printed no job ID: {output!r:.200}", fix="see `squeue --me`")
    return str(job_ids[-1])


def _build_sbatch_env(env: Mapping[str, str], script: BatchScript) -> dict[str, str]:
    overriding_names = {_OVERRIDING_VARIABLES.get(name) for name in script.directives}
    is_in_job = "SLURM_JOB_ID" in env

    def is_exported(name: str) -> bool:
        is_user_setting = name.startswith("SLURM_") and not is_in_job
        return name not in overriding_names and (
            is_user_setting or not _FILTERED_VARIABLE.fullmatch(name)
        )

    return {name: value for name, value in env.items() if is_exported(name)} | script.secrets


def _log(text: str) -> None:
    print(f"launchpad: {strip_control_codes(text)}", file=sys.stderr)
