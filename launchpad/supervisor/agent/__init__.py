"""The agent of each node: starts, monitors and stops its ranks when the leader requests it."""
