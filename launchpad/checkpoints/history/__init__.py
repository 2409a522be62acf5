"""The in-memory model of a run's saves. It performs no I/O."""
