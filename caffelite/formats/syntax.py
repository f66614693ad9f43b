"""Protobuf's text syntax: one quick scan for what its parser does not report, then the parse, with clear errors."""

from __future__ import annotations

import re
import sys
import unicodedata
from dataclasses import dataclass

from google.protobuf import text_format
from google.protobuf.message import Message

from caffelite.errors import CaffeError, located, suggestion
from caffelite.formats.forks import MISSING_SETTINGS, missing_layer
from caffelite.formats.kinds import Kind, identify_text, wrong_kind
from caffelite.formats.neutral import without_neutral_settings
from caffelite.proto import caffe_pb2

MAX_NESTING = 32
MAX_BACKSLASHES = 100  # in a row; protobuf's time grows with the square of such a run
UNCLOSED = sys.maxsize
MAX_QUOTED = 80  # characters of the user's text in a message

_TOKEN = re.compile(
    r"""(?P<comment>\#.*)
      | (?P<open>[{<]) | (?P<close>[}>])
      | (?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*')
      | (?P<curly>[“”„][^“”„"\n]*[“”"]|[‘’][^‘’'"\n]*[‘’'])
      | (?P<minus>-[ \t]+)
      | (?P<space>[\xa0\u2000-\u200d\u202f\u2060\u3000\ufeff\x1a])
      | (?P<stray>["']|[^\s!-~])""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\?'"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
_LAST_WORD = re.compile(r"(?<!\w)(\w+)\W*\Z")
_LAYER_TYPE = re.compile(r"""\btype\s*:\s*["']?(?P<type>\w+)["']?|(?P<open>[{<])|(?P<close>[}>])|"[^"\n]*"|'[^'\n]*'""")
_COMMENT = re.compile(r"#.*")


@dataclass
class Block:
    """A top-level `field { ... }` or `field: "text"`, and the lines that it spans."""

    field: str
    first: int
    last: int


def parse_text(text: str, message: Message, source: str, kind: Kind) -> list[Block]:
    """Fill the message from the text, which should be of this kind, and return its top-level blocks."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    found = identify_text(text)
    if found in (Kind.EMPTY, Kind.HTML, Kind.LFS):
        raise wrong_kind(source, found, kind)
    text, blocks = _scan(text, source)
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        if "has no field named" in str(error) and (shorter := without_neutral_settings(text, message)) != text:
            message.Clear()
            return parse_text(shorter, message, source, kind)
        if found not in (kind, Kind.TEXT) and not message.ListFields():
            raise wrong_kind(source, found, kind) from None
        raise _explain(error, text.split("\n"), blocks, source) from None
    return blocks


def _scan(text: str, source: str) -> tuple[str, list[Block]]:
    """Find the blocks, check nesting and strings, and undo what pasting from a web page did to quotes and spaces."""
    blocks: list[Block] = []
    depth, line, counted, block_end = 0, 1, 0, 0

    def line_at(position: int) -> int:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, position), position
        return line

    def fault(token: re.Match[str], cause: str) -> CaffeError:
        return CaffeError(f"{source}:{line_at(token.start())}: {cause}")

    def open_block(token: re.Match[str]) -> None:
        named = _LAST_WORD.search(_COMMENT.sub("", text[block_end : token.start()]))
        # A block with no name continues a list: layer: [{...}, {...}]
        field = named[1] if named else blocks[-1].field if blocks else ""
        blocks.append(Block(field, line_at(token.start()) - (named[0].count("\n") if named else 0), UNCLOSED))

    def close_block(token: re.Match[str]) -> None:
        nonlocal block_end
        blocks[-1].last, block_end = line_at(token.start()), token.end()

    def visit(token: re.Match[str]) -> str:
        nonlocal depth
        word = token.group()
        match token.lastgroup:
            case "open":
                depth += 1
                if depth > MAX_NESTING:
                    raise fault(token, f"blocks nest more than {MAX_NESTING} deep; are closing braces missing?")
                if depth == 1:
                    open_block(token)
            case "close":
                depth -= 1
                if depth < 0:
                    raise fault(token, f'"{word}" closes no block; remove it, or add the missing opening brace')
                if depth == 0:
                    close_block(token)
            case "string" | "curly":
                if depth == 0:
                    open_block(token)
                    close_block(token)
                if "\\" in word:
                    with located(f"{source}:{line_at(token.start())}"):
                        word = _checked_escapes(word)
                return word if token.lastgroup == "string" else f'"{word[1:-1]}"'
            case "minus":
                return "-"
            case "space":
                return " "
            case "stray":
                raise fault(token, _stray_character(word, text[token.end() : token.end() + 1000].partition("\n")[0]))
        return word

    return _TOKEN.sub(visit, text), blocks


def _checked_escapes(string: str) -> str:
    if "\\" in _ESCAPE.sub("", string):
        raise CaffeError(f"a backslash in {string[:MAX_QUOTED]} starts no escape; in a path write / or \\\\")
    if "\\" * (MAX_BACKSLASHES + 1) in string:
        raise CaffeError(f"a string has more than {MAX_BACKSLASHES} backslashes in a row")
    # Protobuf knows this one escape in C++ but not in Python.
    return _ESCAPE.sub(lambda escape: "?" if escape[0] == "\\?" else escape[0], string)


def _stray_character(character: str, rest_of_line: str) -> str:
    if character in "\"'":
        curly = re.search("[“”‘’]", rest_of_line)
        return f"a string has no closing {character}" + (f"; replace the curly quote {curly[0]}" if curly else "")
    if character in "\0\ufffd":
        return "these bytes are not text; save the file as UTF-8"
    name = unicodedata.name(character, "control character").lower()
    return f"the character {character!r} (U+{ord(character):04X}, {name}) is not allowed here; retype it in ASCII"


def _explain(error: text_format.ParseError, lines: list[str], blocks: list[Block], source: str) -> CaffeError:
    number = min(error.GetLine() or len(lines), len(lines))
    cause = re.sub(r"\A\d+:\d+ : ", "", str(error)).removeprefix(f"'{lines[number - 1]}': ").removeprefix("'': ")
    block = next((block for block in reversed(blocks) if block.first <= number <= block.last), None)
    if block is not None:
        body = _COMMENT.sub("", "\n".join(lines[block.first - 1 : block.last]))
        if reason := _unknown_type(body, "has no field named" in cause and block.field == "layer"):
            return CaffeError(f"{source}:{block.first}: {reason}")
        if block.last == UNCLOSED and re.search(r"""Expected "[}>]"|no field named "layers?"|'':""", str(error)):
            return CaffeError(f'{source}:{block.first}: this "{block.field}" block is never closed; a }} is missing')
    return CaffeError(f"{source}:{number}: {_reword(cause, lines[number - 1].strip()[:MAX_QUOTED])}")


def _unknown_type(body: str, any_type: bool) -> str | None:
    """Why the block's layer cannot be had: a fork's that we lack, or with `any_type`, whatever is not registered."""
    from caffelite.layers import unknown_type

    depth = 0
    for token in _LAYER_TYPE.finditer(body):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        name = token["type"] if depth == 1 else None
        if name and (reason := missing_layer(name, body) or (unknown_type(name) if any_type else None)):
            return reason
    return None


def _reword(cause: str, line: str) -> str:
    pool = caffe_pb2.DESCRIPTOR.pool
    if found := re.match(r'Message type "(caffe\.\w+)" has no field named "(.*)"', cause):
        return _unknown_field(found[1].removeprefix("caffe."), found[2][:MAX_QUOTED])
    if found := re.match(r'Enum type "([\w.]+)" has no value (?:named|with number) (.*)\.', cause):
        enum, value = pool.FindEnumTypeByName(found[1]), found[2][:MAX_QUOTED]
        if enum.name == "LayerType" and value.startswith(("'", '"')):
            return f'a quoted type such as {value} belongs in a "layer" block; this one is the older "layers"'
        names = list(enum.values_by_name)
        hint = suggestion(value.strip("\"'"), names).replace('"', "") or f" Choose from {', '.join(names)}."
        return f"{value} is not a valid {enum.name}.{hint}"
    if found := re.search(r'should not have multiple "(\w+)" fields', cause):
        why = ", as the YOLO fork does to train at several sizes" if found[1] == "resize_param" else ""
        return f'"{found[1]}" is given twice{why}; keep one'
    if cause.endswith("got /."):
        return f"a comment starts with #, in: {line}"
    if cause.startswith("Expected string"):
        return f"text must be in quotes, in: {line}"
    if cause.startswith(("Couldn't parse integer", "Value out of range")):
        return f"expected a whole number in the field's range, in: {line}"
    if cause.startswith("Couldn't parse float"):
        return f"expected a number, in: {line}"
    return f"{cause[:1].lower()}{cause[1 : 2 * MAX_QUOTED].rstrip('.')}, in: {line}"


def _unknown_field(owner: str, name: str) -> str:
    messages = caffe_pb2.DESCRIPTOR.message_types_by_name
    fields = messages[owner].fields_by_name
    start = f'{owner} has no field "{name}".'
    if name[:1].isdigit():
        return f"{name} stands where a field name should. Write decimals with a point, and lists as [1, 2]."
    if fork := MISSING_SETTINGS.get((owner, name)):
        return (
            f'the setting "{name}" is from the {fork} fork, and caffelite does not have it. '
            "It can change the result, so remove it only if you can do without it."
        )
    if owner == "LayerParameter" and name in ("blobs_lr", "weight_decay"):
        return f'{start} That is the older "layers" form; write param {{ lr_mult: ... decay_mult: ... }}.'
    homes = [key for key, field in fields.items() if field.message_type and name in field.message_type.fields_by_name]
    if homes := [home for home in homes if home not in ("layer", "layers")]:
        return f"{start} It belongs inside {' or '.join(homes)}."
    if owner != "LayerParameter" and name in messages["LayerParameter"].fields_by_name:
        return f"{start} It belongs directly inside a layer; check the braces before it."
    return start + suggestion(name, fields)
