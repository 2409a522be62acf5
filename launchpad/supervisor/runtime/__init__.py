"""Services that the leader and the agents share: console, signals, threads and child processes."""
