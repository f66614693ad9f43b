"""Names come from files that anybody may have written, and a terminal obeys the control characters in them."""

from __future__ import annotations

import re

# Control codes, marks that reverse the direction of text, and the stand-ins for a file name's undecodable bytes.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "\n\t") -> str:
    """The text with its control characters, except those to `keep`, spelled as in a Python string."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
