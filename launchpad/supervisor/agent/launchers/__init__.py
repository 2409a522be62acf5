"""The two ways to start ranks: through torchrun, or through a command that the user wraps."""
