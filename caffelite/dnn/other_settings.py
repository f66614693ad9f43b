"""OpenCV hands a custom layer any setting in its block, as text. Caffe's schema must not see those that it lacks."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from caffelite.proto.caffe_pb2 import NetParameter

_ITEM = re.compile(
    r"""\#.*
      | (?<![\w.])(?P<name>[A-Za-z_]\w*)\s*(?::\s*)?(?:(?P<open>[{<])|(?<![\w])(?P<value>"[^"\n]*"|'[^'\n]*'|[\w.+-]+))
      | "[^"\n]*" | '[^'\n]*' | (?P<brace>[{<]) | (?P<close>[}>])""",
    re.VERBOSE,
)


def lift_other_settings(text: str, types: Collection[str]) -> tuple[str, dict[str, dict[str, str]]]:
    """The text with blanks for those settings in layers of these types, and the settings by their layer's name."""
    lifted, cuts = {}, []
    blocks: list[tuple[Any, int]] = [(NetParameter.DESCRIPTOR, 0)]  # each open one's descriptor or None, and start
    known: dict[str, str] = {}
    unknown: dict[str, str] = {}
    spans: list[tuple[int, int]] = []
    for item in _ITEM.finditer(text):
        owner = blocks[-1][0]
        field = owner.fields_by_name.get(item["name"]) if owner and item["name"] else None
        if item["open"] or item["brace"]:
            blocks.append((field.message_type if field else None, item.start()))
        elif item["value"] and len(blocks) > 1:
            if not field:
                unknown[item["name"]] = item["value"].strip("\"'")
                spans += [item.span()] if owner else []
            elif len(blocks) == 2:
                known[item["name"]] = item["value"].strip("\"'")
        elif item["close"] and len(blocks) > 1:
            _, start = blocks.pop()
            if not owner and blocks[-1][0] and len(blocks) > 1:
                spans.append((start, item.end()))
            if len(blocks) == 1:
                if known.get("type") in types:
                    lifted[known.get("name", "")] = unknown
                    cuts += spans
                known, unknown, spans = {}, {}, []
    kept, position = [], 0
    for start, end in cuts:
        kept += [text[position:start], "\n" * text.count("\n", start, end)]
        position = end
    return "".join(kept) + text[position:], lifted
