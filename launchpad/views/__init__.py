"""Displays of a run: `launchpad top` and the HTML report."""
