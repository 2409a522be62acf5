"""Converts dataclasses and named tuples to and from JSON objects whose keys are declared.

A key is part of a file format or protocol and never changes; its field can be renamed freely:

    @dataclass
    class Failure:
        location: Annotated[str | None, Key("place")] = None

A field without a `Key` is not serialized. This module does not use pydantic, whose import would
slow down `launchpad status`.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from types import NoneType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

type _Decoder = Callable[[Any], Any]


class Key(str):
    """The JSON key of the annotated field."""


class _Field(NamedTuple):
    attribute: str
    key: str
    decoder: _Decoder | None  # None if the JSON value needs no conversion


def encode_record(record: object) -> dict[str, Any]:
    """Return the fields of `record` by key. Tuples become lists, and nested records objects."""
    if not (fields := _list_fields(type(record))):
        raise TypeError(f"{type(record).__name__} has no field annotated with a Key")
    return {field.key: _encode_value(getattr(record, field.attribute)) for field in fields}


def decode_record[T](record_type: type[T], values: Mapping[str, Any]) -> T:
    """Unknown keys are ignored. A missing key gets its field's default, or raises TypeError."""
    arguments = {}
    for field in _list_fields(record_type):
        if field.key in values:
            value = values[field.key]
            if field.decoder and value is not None:
                value = field.decoder(value)
            arguments[field.attribute] = value
    return record_type(**arguments)


def _encode_value(value: object) -> object:
    if _list_fields(type(value)):
        return encode_record(value)
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    return value


def _read_fields(record_type: type) -> tuple[_Field, ...]:
    fields = []
    for attribute, annotation in get_type_hints(record_type, include_extras=True).items():
        if get_origin(annotation) is Annotated:
            value_type, *metadata = get_args(annotation)
            for key in metadata:
                if isinstance(key, Key):
                    fields.append(_Field(attribute, str(key), _find_decoder(value_type)))
    return tuple(fields)


_list_fields: Callable[[type], tuple[_Field, ...]] = cache(_read_fields)


def _find_decoder(value_type: Any) -> _Decoder | None:
    """Supports a record, a tuple of JSON values, and either of these or None."""
    if get_origin(value_type) is Union:
        members = [member for member in get_args(value_type) if member is not NoneType]
        return _find_decoder(members[0]) if len(members) == 1 else None
    if get_origin(value_type) is tuple:
        return tuple
    if isinstance(value_type, type) and _list_fields(value_type):
        return partial(decode_record, value_type)
    return None
