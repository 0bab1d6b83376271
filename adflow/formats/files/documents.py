"""JSON that is not one object a line: an array, indented objects, or objects with nothing between them."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from adflow.errors import UserError
from adflow.formats.files import lines
from adflow.formats.files.lines import Block, search
from adflow.formats.files.opening import MIB
from adflow.formats.rejects import quote

# Indentation makes an object longer than the record that it holds.
_MAX_OBJECT_CHARACTERS = MIB

_ARRAY = re.compile(r'\s*\[\s*(\]\s*\Z|[{"\[]|-?\d+\s*(,|\]\s*\Z))')
_INDENTED = re.compile(r'\s*\{[ \t\r]*\n\s*"')
# A line that is JSON by itself, or a lone bracket, followed by a line that is no JSON.
_ODD_FIRST_LINE = re.compile(r'\s*(\[|\[.*\])[ \t\r]*\n\s*(?!-?\d+\s*,?\s*[\n\]])[^\s\[\]{}",]')
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1e]*")
_NEXT_ON_THE_LINE = re.compile(r"[ \t]*(,|\{)")
_JOINT = re.compile(r"\}[ \t]*\{")
_FIRST_KEY = re.compile(r'\{\s*("[^"\n]*")')
_INDENT = re.compile(r"\n\s*")

# Numbers stay text, since only the end of the object is wanted.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


def is_document(head: str) -> bool:
    """Whether a file that starts like this has to be cut into objects, and not into lines."""
    if _ARRAY.match(head):
        return not _ODD_FIRST_LINE.match(head)
    head = head.lstrip()
    if head.startswith("{") and (end := _end_of_object(head, 0)):
        return "\n" in head[:end] or bool(_NEXT_ON_THE_LINE.match(head, end))
    return bool(_INDENTED.match(head) or (head.startswith("{") and _JOINT.search(head.partition("\n")[0])))


def read_objects(name: str, file: TextIO) -> Iterator[Block]:
    """The text of each object on one line, with the number of the line that it starts on.

    A broken object is passed on, to be rejected, if the start of the next can be found. Raises UserError.
    """
    text, start, line, open_arrays, is_last = "", 0, 1, 0, False
    numbers: list[int] = []
    objects: list[str] = []
    while not is_last or start < len(text):
        if not is_last and len(text) - start <= _MAX_OBJECT_CHARACTERS:
            if objects:
                yield Block(numbers, objects)
                numbers, objects = [], []
            more = file.read(lines.BLOCK_CHARACTERS)
            text, start, is_last = text[start:] + more, 0, not more
            continue
        if between := _BETWEEN.match(text, start)[0]:  # type: ignore[index]
            start, line = start + len(between), line + between.count("\n")
            open_arrays += between.count("[") - between.count("]")
            continue
        if text[start] != "{":
            found = quote(text[start : start + 50])
            raise UserError(f"{name}, line {line}: expected a JSON object, and found {found}")
        end = _end_of_object(text, start) or _end_of_broken_object(text, start, is_last)
        if not end or end - start > _MAX_OBJECT_CHARACTERS:
            raise UserError(
                f"{name}, line {line}: a JSON object is broken or over {_MAX_OBJECT_CHARACTERS // MIB} MiB. "
                "If the records are a list inside it, take them out, as with: jq -c '.data[]'"
            )
        numbers.append(line)
        objects.append(_INDENT.sub(" ", text[start:end]))
        start, line = end, line + text.count("\n", start, end)
        open_arrays -= objects[-1].rstrip().endswith("]")
    if objects:
        yield Block(numbers, objects)
    if open_arrays > 0:
        raise UserError(f"{name} is unfinished: its JSON array is still open at line {line}")


def split_joined(block: Block) -> Block:
    """Cut each line that holds several whole objects, as where two files of JSON lines were joined."""
    has_json = "{" in (block.records[0][0], block.records[-1][0])
    if not has_json or not search(_JOINT, block.records):
        return block
    pairs = zip(block.numbers, block.records, strict=True)
    pieces = [(number, piece) for number, line in pairs for piece in _objects_of(line)]
    return Block([number for number, _ in pieces], [piece for _, piece in pieces])


def _objects_of(line: str) -> Iterator[str]:
    """What follows the last whole object is a piece too, unless no object starts there."""
    start = 0
    while (end := _end_of_object(line, start)) and (joint := _JOINT.match(line, end - 1)):
        yield line[start:end]
        start = joint.end() - 1
    yield line[start:]


def _end_of_object(text: str, start: int) -> int | None:
    # A decoding error counts the lines before it, so a short slice is tried first, to keep that cheap.
    for size in (2048, 32_768, _MAX_OBJECT_CHARACTERS):
        piece = text[start : start + size]
        try:
            return start + _decode(piece)[1]
        except json.JSONDecodeError as error:
            if error.pos < len(piece) - 16 and not error.msg.startswith("Unterminated"):
                break
        except RecursionError:
            break
    return None


def _end_of_broken_object(text: str, start: int, is_last: bool) -> int | None:
    """Where the next object that starts with the same key does, or else the end of the file."""
    key = _FIRST_KEY.match(text, start)
    following = key and re.compile(r"\{\s*" + re.escape(key[1])).search(text, start + 1)
    if following:
        return following.start()
    return len(text) if is_last and not _JOINT.search(text, start) and "}," not in text[start:] else None
