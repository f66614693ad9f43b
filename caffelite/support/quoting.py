"""Spelling a command so that it can be pasted into the user's shell."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable


def command_line(words: Iterable[object]) -> str:
    """The words, quoted for this system's shells."""
    return " ".join(map(quote_for_windows if os.name == "nt" else shlex.quote, map(str, words)))


def quote_for_windows(word: str) -> str:
    """Both cmd.exe and PowerShell take double quotes, but each expands its own variables inside them."""
    if re.fullmatch(r"[\w./\\:=+-]+", word):
        return word
    is_cmd = "PROMPT" in os.environ  # which PowerShell does not set
    if not is_cmd and re.search('[$`"\u201c-\u201e]', word):
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"  # it takes curly quotes for straight ones
    # Written as %"NAME"%, a name is no variable's, and the program still gets %NAME%.
    return "%".join(map(_in_double_quotes, word.split("%") if is_cmd else [word]))


def _in_double_quotes(text: str) -> str:
    """The C runtime halves the backslashes before a quote, and reads two quotes as one."""
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', '""') + '"'
