"""Backups, quarantine and rollback: the only checkpoint code that modifies the user's files."""
