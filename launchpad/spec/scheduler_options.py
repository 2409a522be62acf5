"""The base class of each scheduler's options for `submit` and `render`, and their lookup."""

import importlib
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from launchpad.spec import SCHEDULERS

REPEATABLE = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
"""Marks a tuple whose flag may be given many times. Flags add to the list in launchpad.yaml."""
RepeatedStrings = Annotated[tuple[str, ...], REPEATABLE]


class SchedulerOptions(BaseModel):
    """Each field is a flag and a key of launchpad.yaml. Its `title` is its metavar in --help."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    only_before_script: ClassVar[frozenset[str]] = frozenset()
    """Options that training scripts often define too. After the script, they are passed to it."""


def get_options_model(scheduler: str) -> type[SchedulerOptions]:
    module = importlib.import_module(f"launchpad.schedulers.{scheduler}.options")
    model: type[SchedulerOptions] = getattr(module, f"{SCHEDULERS[scheduler]}Options")
    return model


def get_options_models() -> dict[str, type[SchedulerOptions]]:
    return {scheduler: get_options_model(scheduler) for scheduler in SCHEDULERS}
