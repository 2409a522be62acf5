"""The leader, on node 0: runs the attempts across all agents and decides on restarts."""
