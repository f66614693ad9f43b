"""Passes over the forks' settings that caffelite lacks, where a file switches them off, as in `larc: false`."""

from __future__ import annotations

import re
from typing import Any

from google.protobuf.message import Message

from caffelite.formats.forks import MISSING_SETTINGS, NEUTRAL_VALUES

_STRING = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'"""
_TOKEN = re.compile(
    rf"""\#.* | {_STRING} | (?P<open>[{{<]) | (?P<close>[}}>])
       | (?P<name>\w+) (?: \s*:\s* (?P<value>[-+.\w]+|{_STRING}) (?:[ \t]*[,;])? )?""",
    re.VERBOSE,
)


def _value(text: str) -> float | str:
    try:
        return float({"false": "0", "true": "1"}.get(text.lower(), text))
    except ValueError:
        return text.strip("\"'")


def without_neutral_settings(text: str, message: Message) -> str:
    """The text of this message, whose braces are balanced. Every line keeps its number."""
    owners: list[Any] = [message.DESCRIPTOR]  # of the open blocks; None for an unknown one
    names = [""]  # the last field in each of them

    def visit(token: re.Match[str]) -> str:
        owner = owners[-1]
        if token["open"]:
            field = owner and owner.fields_by_name.get(names[-1])
            owners.append(field and field.message_type)
            names.append("")
        elif token["close"]:
            del owners[-1], names[-1]
        elif name := token["name"]:
            names[-1] = name
            is_missing = owner and (owner.name, name) in MISSING_SETTINGS
            if is_missing and token["value"] and _value(token["value"]) == NEUTRAL_VALUES.get(name):
                return "\n" * token[0].count("\n")
        return token[0]

    return _TOKEN.sub(visit, text)
