"""Copies a job's code, so that restarts, queued jobs and pods run what the user launched."""
