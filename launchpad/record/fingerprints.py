"""Reads the fingerprints by which a process without the job's secrets recognises them."""

from launchpad.record.run_directory import RunDirectory


def read_fingerprints(run_directory: RunDirectory) -> list[str]:
    events = run_directory.read_events(with_key="fingerprints")
    return sorted({fingerprint for event in events for fingerprint in event["fingerprints"]})
