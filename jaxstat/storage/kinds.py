"""What a table says of one kind of stored value: its name, its class, and how each becomes the other's fields."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

Fields = dict[str, Any]
"""By the format's own names, which do not follow the code's."""


class Kind(NamedTuple):
    name: str
    cls: type
    write: Callable[[Any], Fields]
    read: Callable[..., Any]
    """It takes the fields as keywords."""
    for_file: Callable[[Any, bool], Fields] | None = None
    """The fields that differ in a file, which holds no functions and, if the flag is false, no rows."""
    is_shared: bool = False
    """Whether a copy of a result holds this very value."""
    is_result: bool = False
    has_subclasses: bool = False
    """Whether it also stands for the subclasses of `cls`."""


class Record:
    """In a `Shape`, an instance of `cls`, with a shape for each attribute."""

    def __init__(self, cls: type, /, **attributes: "Shape") -> None:
        self.cls, self.attributes = cls, attributes
        RECORDS.append(self)


RECORDS: list[Record] = []
"""All that the tables have, for a test to hold against their classes."""

Shape = str | tuple | Record | None
"""A picture of a nested value. A string stands where the field of that name lies, and None for what is not stored."""


def same_names(cls: type, names: str, /, **others: Shape) -> Record:
    """A record whose attributes in `names` are called what the format calls them."""
    return Record(cls, **{name: name for name in names.split()}, **others)


def _take_apart(shape: Shape, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(shape, str):
        yield shape, value
    elif isinstance(shape, tuple):
        for part, item in zip(shape, value, strict=True):
            yield from _take_apart(part, item)
    elif shape is not None:
        for attribute, part in shape.attributes.items():
            yield from _take_apart(part, getattr(value, attribute))


def put_together(shape: Shape, fields: Fields) -> Any:
    """An attribute takes its class's default if its field is absent, as it is from a file older than the attribute."""
    if isinstance(shape, str):
        return fields[shape]
    if isinstance(shape, tuple):
        return tuple(put_together(part, fields) for part in shape)
    if shape is None:
        return None
    parts = {name: part for name, part in shape.attributes.items() if not isinstance(part, str) or part in fields}
    return shape.cls(**{name.lstrip("_"): put_together(part, fields) for name, part in parts.items()})


def fields_of(shape: Shape, value: Any) -> Fields:
    return dict(_take_apart(shape, value))


def pictured(name: str, shape: Record, **options: Any) -> Kind:
    """The kind whose fields are just those in the picture."""
    return Kind(name, shape.cls, partial(fields_of, shape), lambda **fields: put_together(shape, fields), **options)


def result_shape(cls: type, static: Shape, arrays: Shape) -> Record:
    """`rounded` says that its numbers are given out in single precision."""
    return Record(cls, _static=static, _arrays=arrays, _single="rounded")


def pictured_result(name: str, cls: type, static: Shape, arrays: Shape, **options: Any) -> Kind:
    return pictured(name, result_shape(cls, static, arrays), is_result=True, **options)
