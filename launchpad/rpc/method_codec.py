"""Encodes the arguments and results of RPC methods as JSON, by their type hints. Never pickles."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter

Method = Callable[..., Any]


@cache
def _get_adapters(method: Method) -> tuple[list[TypeAdapter[Any]], TypeAdapter[Any]]:
    hints = get_type_hints(method, include_extras=True)
    parameters = list(inspect.signature(method).parameters)[1:]
    return [TypeAdapter(hints[name]) for name in parameters], TypeAdapter(hints["return"])


def preload_adapters(method: Method) -> None:
    _get_adapters(method)


def encode_arguments(method: Method, arguments: tuple[Any, ...]) -> list[Any]:
    pairs = zip(_get_adapters(method)[0], arguments, strict=True)
    return [adapter.dump_python(value) for adapter, value in pairs]


def decode_arguments(method: Method, encoded: list[Any]) -> list[Any]:
    pairs = zip(_get_adapters(method)[0], encoded, strict=True)
    return [adapter.validate_python(value) for adapter, value in pairs]


def encode_result(method: Method, result: Any) -> Any:
    return _get_adapters(method)[1].dump_python(result)


def decode_result(method: Method, encoded: Any) -> Any:
    return _get_adapters(method)[1].validate_python(encoded)
