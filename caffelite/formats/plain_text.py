"""A quick reader for the part of protobuf's text syntax that nearly every file keeps to.

That is `name: value` and `name { ... }`, with no lists and no escapes. Protobuf's own parser takes eight times as long,
so it gets only the other texts, and those with a fault, which it alone reports.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_ENTRY = re.compile(
    r"""\s*(?: (\w+) \s* (?: :\s*("[^"\\\n]*"|'[^'\\\n]*'|[a-zA-Z_][\w+-]*|(?:[\d+-]|\.\d)[\w.+-]*) (?:\s*[,;])?
                           | (?::\s*)? \{ )
             | (\}) (?:\s*[,;])?
             | \#.*
             | (\S[\s\S]*) )""",
    re.VERBOSE | re.ASCII,
)
_PARSERS: dict[int, Callable[[str], Any]] = {
    FieldDescriptor.TYPE_INT32: functools.partial(text_format.ParseInteger, is_signed=True),
    FieldDescriptor.TYPE_INT64: functools.partial(text_format.ParseInteger, is_signed=True, is_long=True),
    FieldDescriptor.TYPE_UINT32: text_format.ParseInteger,
    FieldDescriptor.TYPE_FLOAT: text_format.ParseFloat,
    FieldDescriptor.TYPE_DOUBLE: text_format.ParseFloat,
    FieldDescriptor.TYPE_BOOL: text_format.ParseBool,
}


def read_plain(text: str, message: Message) -> bool:
    """Fill the empty message as protobuf would. If the text is not plain and right, leave it empty and return False."""
    try:
        _fill(text, message)
    except (KeyError, ValueError):
        message.Clear()
        return False
    return True


def _fill(text: str, message: Message) -> None:
    outer: list[Message] = []
    for name, word, close, rest in _ENTRY.findall(text.rstrip()):
        if name:
            field = message.DESCRIPTOR.fields_by_name[name]
            repeats = not field.has_presence  # in proto2, every single field has it
            if (not repeats and message.HasField(name)) or bool(word) == bool(field.message_type):
                raise ValueError(name)
            if not word:
                outer.append(message)
                message = getattr(message, name).add() if repeats else getattr(message, name)
                message.SetInParent()
            elif repeats:
                getattr(message, name).append(_value(field, word))
            else:
                setattr(message, name, _value(field, word))
        elif close and outer:
            message = outer.pop()
        elif close or rest:
            raise ValueError(close or rest)
    if outer:
        raise ValueError("a block is not closed")


@functools.lru_cache(maxsize=1024)
def _value(field: Any, word: str) -> Any:
    if field.type == FieldDescriptor.TYPE_STRING and word[0] in "\"'":
        return word[1:-1]
    return text_format.ParseEnum(field, word) if field.enum_type else _PARSERS[field.type](word)
