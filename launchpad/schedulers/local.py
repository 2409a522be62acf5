"""Runs the supervisor in the current process: on a plain machine, in a Slurm job or in a pod."""

import os
from collections.abc import Mapping

from launchpad.job_environment import JobEnvironment
from launchpad.record.run_directory import RunDirectory
from launchpad.spec.job import JobSpec
from launchpad.spec.load import register_secrets
from launchpad.supervisor.main import supervise
lazy from launchpad.schedulers.k8s.job_environment import KubernetesJobEnvironment
lazy from launchpad.schedulers.slurm.job_environment import SlurmJobEnvironment


def supervise_locally(spec: JobSpec, resumed_directory: RunDirectory | None = None) -> int:
    register_secrets(spec)
    return supervise(spec, _detect_job_environment, resumed_directory)


def _detect_job_environment(env: Mapping[str, str] = os.environ) -> JobEnvironment:
    if env.get("LAUNCHPAD_SITE") == "k8s":
        return KubernetesJobEnvironment(env)
    if env.get("SLURM_JOB_ID"):
        return SlurmJobEnvironment(env)
    return JobEnvironment(env)
