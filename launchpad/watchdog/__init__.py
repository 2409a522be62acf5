"""Detects hangs, deadlocks, stragglers and memory exhaustion from samples of the ranks."""
