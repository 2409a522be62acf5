"""The Slurm back end: renders and submits the batch script, and requeues the job from inside it."""
