"""The command-line interface: parses arguments, calls the lower layers, and prints."""
