"""Codecs between Python objects and stored trees, whose keys are independent of field names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Codec(NamedTuple):
    """A pair of inverse functions between an object and a tree of JSON values and arrays."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def convert_lists_to_tuples(value: Any) -> Any:
    """Returns the JSON `value` with every list converted to a tuple, as frozen specs require."""
    if isinstance(value, dict):
        return {name: convert_lists_to_tuples(item) for name, item in value.items()}
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value


# This codec stores scalars, arrays and nested tuples of them unchanged.
PLAIN = Codec(lambda value: value, convert_lists_to_tuples)
# This codec stores an array as a list in the JSON description.
INLINE_ARRAY = Codec(lambda array: np.asarray(array).tolist(), np.array)


def make_optional_codec(codec: Codec) -> Codec:
    """Returns a codec that stores None as null, and any other value through `codec`."""
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda stored_tree: None if stored_tree is None else codec.decode(stored_tree),
    )


def make_sequence_codec(codec: Codec) -> Codec:
    """Returns a codec for a tuple whose items are stored through `codec`."""
    return Codec(
        lambda items: list(map(codec.encode, items)),
        lambda stored_tree: tuple(map(codec.decode, stored_tree)),
    )


def make_record_codec(record_type: Any, /, **fields: str | tuple[str, Codec]) -> Codec:
    """Returns a codec for a dataclass or a named tuple.

    If a stored tree lacks a field's key, the field gets its default. A new field with a default
    therefore needs no migration.

    Args:
        record_type: The dataclass or named tuple class to encode and decode.
        **fields: For each field, its stored key, or its stored key and its codec.

    Raises:
        TypeError: If `fields` does not list exactly the fields of `record_type`.
    """
    names = getattr(record_type, "_fields", None)
    names = names or [field.name for field in dataclasses.fields(record_type)]
    if mismatches := sorted(set(names) ^ set(fields)):
        raise TypeError(f"The schema of {record_type.__name__} does not match in {mismatches}.")
    entries = {name: (key, PLAIN) if isinstance(key, str) else key for name, key in fields.items()}
    decoders = {key: (name, codec.decode) for name, (key, codec) in entries.items()}

    def encode_record(record: Any) -> dict[str, Any]:
        return {key: codec.encode(getattr(record, name)) for name, (key, codec) in entries.items()}

    def decode_record(stored_tree: Mapping[str, Any]) -> Any:
        values = {decoders[key][0]: decoders[key][1](value) for key, value in stored_tree.items()}
        return record_type(**values)

    return Codec(encode_record, decode_record)


def make_union_codec(variants: Mapping[str, tuple[type, Codec]]) -> Codec:
    """Returns a codec for one of several record types, which the stored key `name` selects.

    Args:
        variants: For each stored name, the class and its codec.
    """
    names = {record_type: name for name, (record_type, _) in variants.items()}

    def encode_record(record: Any) -> dict[str, Any]:
        name = names[type(record)]
        return variants[name][1].encode(record) | {"name": name}

    def decode_record(stored_tree: Mapping[str, Any]) -> Any:
        fields = dict(stored_tree)
        return variants[fields.pop("name")][1].decode(fields)

    return Codec(encode_record, decode_record)
