"""The run directory: its events and logs, and the reports that are built from them."""
