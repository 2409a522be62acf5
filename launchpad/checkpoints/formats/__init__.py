"""Read-only validation of checkpoint files and directories. Nothing is unpickled."""
