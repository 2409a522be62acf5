"""The authenticated RPC connection between each remote agent and the leader."""
