"""Warns once per run about each capability that the probe has lost."""

from functools import cache

from launchpad.probe.capabilities import DESCRIPTIONS
from launchpad.supervisor.runtime.run_reporter import RunReporter


def warn_of_lost_capability(reporter: RunReporter, capability: str, reason: str) -> None:
    topic, warned_topics = f"capability:{capability}", _get_warned_topics(reporter)
    if topic not in warned_topics:
        warned_topics.add(topic)
        description = DESCRIPTIONS[capability]
        text = f"capability {capability} is lost, so launchpad cannot {description}: {reason}"
        reporter.warn(topic, (), text)


@cache
def _get_warned_topics(reporter: RunReporter) -> set[str]:
    """Initialized from the run record, because a previous leader may already have warned."""
    return {
        event["topic"]
        for event in reporter.run_directory.read_all_events()
        if event["type"] == "warning"
    }
