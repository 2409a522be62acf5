"""Preflight checks: collects facts about a host, and evaluates them before the job starts."""
