"""Selects a checkpoint between attempts, passes it to the script, and verifies the resume."""
