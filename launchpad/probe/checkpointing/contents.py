"""Classifies a saved object as training state, weights or data, by a shallow inspection."""

from __future__ import annotations

import functools
import itertools
import numbers
import re
import sys
import zlib
from typing import Any, Dict

from . import names

# `holds`: a subset of weights, optimizer, progress and extra. Empty for data.
# `position`: the stage, epoch and step, each None if absent.
# `shape`: a checksum of the keys, equal for two saves of the same structure.
Contents = Dict[str, Any]

_MAX_KEYS = 64
_MAX_DEPTH = 3
_COUNTER_NAME_GROUPS = (
    ("stage", "phase", "fold"),
    ("epoch", "current_epoch", "cur_epoch", "start_epoch", "next_epoch", "epochs_run"),
    (
        *("global_step", "global_steps", "step", "iteration", "iter", "iter_num", "cur_iter"),
        *("num_updates", "completed_steps", "train_step", "next_step", "current_step", "steps"),
        *("it", "itr"),
    ),
)
_COUNTER_NAMES = frozenset(itertools.chain(*_COUNTER_NAME_GROUPS))
_CONFIG_KEY_PATTERN = (
    r"arg|conf|cfg|hparam|hyper|^opts?$|sched|scaler|callback|loops|sampler|loader|rng|metric"
)
_MODEL_KEY_PATTERN = (
    r"model|state_dict|^net|weight|^params?$|^module|^ema|^[wgd]$|generator|encoder|student"
)
_PARAMETER_KEY_PATTERN = r"weight|bias|running_mean|gamma|lora_|\.\d+\."


def classify_contents(saved_object: Any, path: str) -> Contents:
    holds: set[str] = set()
    counters: dict[str, int] = {}
    keys: list[str] = []
    level = [("", saved_object)]
    tensor_type = _get_tensor_type()
    for _ in range(_MAX_DEPTH):
        next_level = []
        for name, value in level[:_MAX_KEYS]:
            if isinstance(value, tensor_type):  # the most common entry, so it is tested first
                if _is_model_name(name):
                    holds.add("weights")
                    keys.append(name)
                elif name in _COUNTER_NAMES and _is_integer(value):
                    counters.setdefault(name, int(value))
                continue
            if _is_optimizer(name, value):
                holds.add("optimizer")
                continue
            entries = _list_entries(value)
            if _is_weights(name, value, entries):
                holds.add("weights")
                keys += [name, *(key for key, _ in entries)]
            elif _is_integer(value):
                counters.setdefault(name, int(value))
            if entries and not re.search(_CONFIG_KEY_PATTERN, name):
                next_level += entries
        keys += [name for name, _ in next_level] if level and level[0][1] is saved_object else []
        # Outer counters were visited first, and take precedence.
        level = next_level
    for name, value in level[:_MAX_KEYS]:
        if name in _COUNTER_NAMES and _is_integer(value):
            counters.setdefault(name, int(value))
    position = [
        next((counters[key] for key in group if key in counters), None)
        for group in _COUNTER_NAME_GROUPS
    ]
    has_progress = position[1:] != [None, None]
    if names.has_data_name(path) and "optimizer" not in holds:
        holds.clear()
    elif has_progress and (
        holds or names.has_checkpoint_name(path) or names.is_auxiliary_state(path)
    ):
        holds.add("progress")
    elif not holds and (names.is_auxiliary_state(path) or names.has_checkpoint_name(path)):
        holds.add("extra" if names.is_auxiliary_state(path) else "weights")
    shape = zlib.crc32(repr(keys).encode())
    return {"holds": sorted(holds), "position": position, "shape": shape}


def _list_entries(value: Any) -> list[tuple[str, Any]]:
    """Return a sample of the items. It reads only plain containers, so that no user code runs."""
    if isinstance(value, (list, tuple)):
        return [("", item) for item in value[:8]]
    if hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", None)
    if not isinstance(value, dict):
        return []
    items = dict.items(value)
    # Counters often follow thousands of weights in one flat dictionary.
    sampled_items = list(itertools.islice(items, _MAX_KEYS // 2))
    if len(items) > len(sampled_items):
        sampled_items += itertools.islice(
            items, max(len(sampled_items), len(items) - _MAX_KEYS // 2), None
        )
    return [(key.lower(), item) for key, item in sampled_items if isinstance(key, str)]


def _get_tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


@functools.lru_cache(maxsize=4096)
def _is_model_name(name: str) -> bool:
    return bool(re.search(_MODEL_KEY_PATTERN, name))


def _is_integer(value: Any) -> bool:
    if isinstance(value, _get_tensor_type()):
        is_plain = type(value).__name__ == "Tensor" and value.device.type == "cpu"
        return bool(is_plain and value.numel() == 1 and "int" in str(value.dtype))
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_optimizer(name: str, value: Any) -> bool:
    if isinstance(value, dict) and dict.__contains__(value, "param_groups"):
        return True
    if any(base.__name__ == "Optimizer" for base in type(value).__mro__):
        return True
    is_nonempty = isinstance(value, (dict, list)) and len(value) > 0
    return is_nonempty and bool(re.match(r"optim(izer)?s?(_states?)?(_dict)?$", name))


def _is_weights(name: str, value: Any, entries: list[tuple[str, Any]]) -> bool:
    if any(base.__name__ == "Module" for base in type(value).__mro__):
        return True
    tensor_type = _get_tensor_type()
    tensor_keys = [key for key, item in entries if isinstance(item, tensor_type)]
    if _is_model_name(name):
        return bool(entries) and (bool(tensor_keys) or not re.search(_CONFIG_KEY_PATTERN, name))
    is_state_dict = isinstance(value, dict) and "_metadata" in getattr(value, "__dict__", ())
    return bool(tensor_keys) and (
        is_state_dict or any(re.search(_PARAMETER_KEY_PATTERN, key) for key in tensor_keys)
    )
