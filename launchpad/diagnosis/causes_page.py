"""Generates the page of causes: `python -m launchpad.diagnosis.causes_page > docs/causes.md`."""

from collections.abc import Iterator

from launchpad.diagnosis.catalogue import Catalogue
from launchpad.diagnosis.cause import Cause, RestartRule
from launchpad.diagnosis.exits import SIGNAL_CAUSES, describe_exit

_RULE_DESCRIPTIONS: dict[RestartRule, str] = {
    "free": "Restart or requeue, not counted",
    "other-node": "Restart, excluding that node where possible",
    "new-port": "Restart on a new port",
    "older-checkpoint": "Restart from an older checkpoint",
    "probe-comms": "Restart with the workaround that passes the communication test",
    "while-progressing": "Restart while the job makes progress",
    "stop": "Stop",
}
_MAX_EXAMPLES = 4


def render_causes_page(catalogue: Catalogue) -> str:
    causes = sorted(catalogue.causes.values(), key=lambda cause: cause.id)
    rows = [
        "<!-- Generated from the catalogue by `python -m launchpad.diagnosis.causes_page`. -->",
        "# Causes of failure",
        "",
        "Every failure gets one of these ids. [diagnosis.md](diagnosis.md) says how it is chosen,",
        "when restarts stop, and how to add your own.",
        "",
        "| Restart rule | Causes |",
        "|---|---|",
    ]
    for rule, description in _RULE_DESCRIPTIONS.items():
        links = ", ".join(f"[{c.id}](#{c.id})" for c in causes if c.restart == rule)
        rows.append(f"| {description} | {links} |")
    rows += [row for cause in causes for row in _render_section(cause)]
    return "\n".join(rows) + "\n"


def _render_section(cause: Cause) -> Iterator[str]:
    yield from ("", f"## {cause.id}", "", f"{cause.title}. {cause.explanation}".strip(), "")
    yield f"- **Fix:** {cause.fix}"
    yield f"- **Restart rule:** {_RULE_DESCRIPTIONS[cause.restart]}."
    definitive = [s for s in cause.signatures if s.weight in ("fatal", "proof") and not s.within]
    texts = [s.text.strip() for s in definitive if not s.pattern and "`" not in s.text]
    examples = [f"`{text}`" for text in texts[:_MAX_EXAMPLES]]
    examples += [
        f"a process that {describe_exit(-signal_number)}"
        + (" (a guess)" if weight == "hint" else "")
        for signal_number, (cause_id, weight) in SIGNAL_CAUSES.items()
        if cause_id == cause.id
    ]
    if examples:
        yield f"- **Signatures include:** {'; '.join(examples)}."
    if primary_causes := sorted({*cause.follows, *cause.explained_by}):
        yield f"- **May be secondary to:** {', '.join(primary_causes)}."


if __name__ == "__main__":
    print(render_causes_page(Catalogue()), end="")
