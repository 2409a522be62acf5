"""Makes a Python process of the job use the run's code snapshot, under the original paths."""
