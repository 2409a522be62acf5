"""Handles checkpoint events during an attempt. `CheckpointManager` is the entry point."""
