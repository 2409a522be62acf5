"""Reads the state of the local host: processes, memory, disk space, GPUs and network."""
