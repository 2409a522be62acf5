"""Checks the nesting depth of YAML without composing the document, which would recurse."""

import yaml


def exceeds_depth(content: bytes, limit: int) -> bool:
    """Raises `yaml.YAMLError`."""
    depth = 0
    for event in yaml.parse(content, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > limit:
            return True
    return False
