"""Builds the `JobSpec` from flags, PET_* variables and launchpad.yaml."""

# Each package schedulers.NAME has options.PREFIXOptions and scheduler.PREFIXScheduler.
SCHEDULERS = {"slurm": "Slurm", "k8s": "Kubernetes"}
