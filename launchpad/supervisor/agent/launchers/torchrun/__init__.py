"""`launchpad run`: starts the ranks through torchrun, and keeps a standby for restarts."""
