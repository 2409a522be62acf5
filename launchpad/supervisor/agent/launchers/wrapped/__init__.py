"""`launchpad wrap`: supervises a command that starts its own ranks."""
