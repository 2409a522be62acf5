"""The Slurm and Kubernetes back ends.

`Scheduler` and `RunHandle` manage a job from outside. `JobEnvironment` is used inside a job.
"""
