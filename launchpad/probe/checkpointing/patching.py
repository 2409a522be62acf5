"""Intercepts calls of a library function, so that a fault in the probe cannot fail the call."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Generator, Optional

from ..capabilities import FaultReporter, get_fault_reporter, require_parameters

# A generator that runs up to its first `yield` before the call, and is then sent the call's
# exception or None. If it yields again, the call is repeated.
Interceptor = Generator[None, Optional[BaseException], None]


class Call:
    """A call's arguments by name, whether they were passed by name or by position."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        code = function.__code__
        self.parameters: tuple[str, ...] = code.co_varnames[
            : code.co_argcount + code.co_kwonlyargcount
        ]
        self.args, self.kwargs = list(args), dict(kwargs)

    def __getitem__(self, name: str) -> Any:
        if name in self.parameters[: len(self.args)]:
            return self.args[self.parameters.index(name)]
        return self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.parameters[: len(self.args)]:
            self.args[self.parameters.index(name)] = value
        else:
            self.kwargs[name] = value


def _resume_interceptor(
    interceptor: Interceptor, error: BaseException | None, report_fault: FaultReporter
) -> bool:
    """Return True if the interceptor yields, and False if it returns or raises."""
    try:
        interceptor.send(error)
    except Exception as fault:
        _report_interface_change(fault, report_fault)
        return False
    return True


def _report_interface_change(fault: Exception, report_fault: FaultReporter) -> None:
    """Report a changed library API. Other errors, such as OSError, come from arguments or disks."""
    if isinstance(fault, (AttributeError, TypeError, KeyError)):
        with contextlib.suppress(Exception):
            report_fault(fault)


def _call_with_interceptor(
    original: Any,
    intercept: Callable[[Call], Interceptor],
    report_fault: FaultReporter,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    try:
        call = Call(original, args, kwargs)
        interceptor = intercept(call)
    except Exception as fault:
        _report_interface_change(fault, report_fault)
        interceptor = None
    if interceptor is None or not _resume_interceptor(interceptor, None, report_fault):
        return original(*args, **kwargs)
    while True:
        try:
            result = original(*call.args, **call.kwargs)
        except BaseException as error:
            if not _resume_interceptor(interceptor, error, report_fault):
                raise
        else:
            if not _resume_interceptor(interceptor, None, report_fault):
                return result


_callers = {"plain": _call_with_interceptor, "uncompiled": _call_with_interceptor}


def hide_from_compiler(dynamo: Any) -> None:
    """Keep torch.compile from tracing the probe when a compiled function saves."""
    _callers["uncompiled"] = dynamo.disable(_call_with_interceptor)


def wrap_function(
    owner: Any,
    name: str,
    intercept: Callable[[Call], Interceptor],
    parameters: tuple[str, ...] = (),
    *,
    uncompiled: bool = False,
) -> None:
    """Patch `owner.name`. Raise if it is missing, or lacks one of the required `parameters`."""
    original = getattr(owner, name)
    require_parameters(original, parameters)
    report_fault = get_fault_reporter()
    caller = "uncompiled" if uncompiled else "plain"

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _callers[caller](original, intercept, report_fault, args, kwargs)

    setattr(owner, name, wrapper)


def get_local_path(target: Any) -> str | None:
    """Return `target` as a string, or None for a file object, descriptor or URL."""
    if not isinstance(target, (str, os.PathLike)):
        return None
    path = os.fspath(target)
    return path if isinstance(path, str) and "://" not in path else None
