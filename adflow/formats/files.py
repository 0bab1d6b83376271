"""Files as people save them, to chunks of rows."""

import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from adflow.errors import UserError
from adflow.formats.doubts import Doubts
from adflow.formats.header import MAX_TITLE_LINES, apply_header, find_header, is_title
from adflow.formats.lines import Block, name_of, open_text, read_blocks, wrong_encoding
from adflow.formats.record import MAX_RECORD_BYTES, is_json
from adflow.formats.records import Layout
from adflow.formats.rejects import quote
from adflow.formats.schema import Chunk, Field, Row, Schema
from adflow.settings import Settings

log = logging.getLogger(__name__)

_EXCEL_HINT = re.compile(rb'"?sep=([\t -~])"?')
# An array on its own or left open, or an indented object. One odd line among records is only a reject.
_JSON_DOCUMENT = re.compile(r'\s*(\[ *([{"]|\d+ *,).*\Z|\[ *(\{.*,)? *\n(\s*[{"]|\s+\d)|\{ *\n\s+")')

_AREAS = Schema("areas", (Field("province"), Field("area", aliases=("region",))))
# A blank is part of an id here, so that "Li Lei" never bans "Li".
_IDS = Schema("ids", (Field("user", aliases=("userid", "users", "uid", "id")),), separators="\t,;")


def read_file(
    path: str | Path,
    schema: Schema,
    settings: Settings,
    *,
    encoding: str = "utf-8",
    now_ms: int,
    on_progress: Callable[[int], None] | None = None,
) -> Iterator[Chunk]:
    """The file's records, without its title, header and empty rows. "-" is standard input.

    Offsets are line numbers, and values are UTF-8. `on_progress` is told, often, how many bytes of the file
    have been read so far. Raises UserError, at any chunk, for a fault of the whole file.
    """
    layout, source = Layout(schema, settings), name_of(path)
    parser = layout.parser

    def parse(block: Block) -> Chunk:
        return layout.parse(source, None, block.numbers, block.lines, now_ms)

    blocks = read_blocks(path, encoding, on_progress)
    first = next(blocks, Block([], []))
    if first.lines and (hint := _EXCEL_HINT.fullmatch(first.lines[0])):
        parser.splitter.given = parser.splitter.given or hint[1].decode()
        first = first.cut(1)
    repeats = set()
    if header := find_header(parser, first.lines):
        above = first.cut(0, header.position)
        records = above.keep([not is_title(parser, header, line, now_ms) for line in above.lines])
        if records.lines:
            yield parse(records)
        apply_header(parser, header, source)
        # Files that were joined end to end repeat it.
        repeats = {mark + first.lines[header.position] for mark in (b"", "\ufeff".encode())}
        first = first.cut(header.position + 1)
    else:
        top = [line.decode(errors="replace") for line in first.lines[: MAX_TITLE_LINES + 1]]
        _check_headless(top, layout, path, encoding)
        parser.splitter.learn(top)
    doubts = Doubts(parser, len(header.names) if header else 0, now_ms)
    for block in chain([first], blocks):
        if any(repeat in block.lines for repeat in repeats):
            block = block.keep([line not in repeats for line in block.lines])
        if block.lines:
            chunk = parse(block)
            doubts.check(chunk)
            yield chunk


def read_areas(path: str | Path, *, encoding: str = "utf-8") -> dict[str, str]:
    """Province to area. Raises UserError."""
    areas: dict[str, str] = {}
    for number, (province, area) in _read_all(path, _AREAS, encoding):
        if areas.setdefault(province, area) != area:
            raise UserError(
                f"{name_of(path)}, line {number}: {quote(province)} is in both {quote(areas[province])} "
                f"and {quote(area)}; keep one"
            )
    return areas


def read_ids(path: str | Path, *, encoding: str = "utf-8") -> list[str]:
    """The distinct users in the first column, or in the one that a header calls `user`. Raises UserError."""
    users = list(dict.fromkeys(user for _, (user,) in _read_all(path, _IDS, encoding)))
    if spaced := next((user for user in users if " " in user), None):
        log.warning(
            "%s: %s is read as one id; only , ; and tabs end a column here", name_of(path), quote(spaced)
        )
    return users


def read_text(path: str | Path, *, encoding: str = "utf-8") -> str:
    """The whole of a small file, such as a task. Raises UserError."""
    with open_text(path, encoding) as file:
        text = file.read(MAX_RECORD_BYTES + 1)
        # Fails on what could not be decoded.
        if len(text.encode()) > MAX_RECORD_BYTES:
            raise UserError(f"{name_of(path)} is over {MAX_RECORD_BYTES // 1024} KiB; is it the right file?")
    return text.removeprefix("\ufeff")


def _read_all(path: str | Path, schema: Schema, encoding: str) -> Iterator[tuple[int, Row]]:
    """The line numbers and rows of a file that is useless in part. The settings for input do not apply."""
    for chunk in read_file(path, schema, Settings.model_construct(), encoding=encoding, now_ms=0):
        if chunk.rejects:
            index, reason, detail = chunk.rejects[0]
            if reason == "bad_encoding":
                raise wrong_encoding(path, encoding)
            layout = ",".join(field.name for field in schema.fields)
            raise UserError(
                f"{chunk.source}, line {chunk.offsets[index]}: {detail}; each line holds {layout}"
            )
        yield from zip(chunk.offsets, chunk.rows, strict=True)


def _check_headless(top: list[str], layout: Layout, path: str | Path, encoding: str) -> None:
    """Raises UserError if no line of a file that starts like this could be read."""
    if _JSON_DOCUMENT.match("\n".join(line[:10_000] for line in top[:2])):
        raise UserError(
            f"{name_of(path)} is a JSON array or indented JSON; write one object a line, as `jq -c` can"
        )
    if not top or layout.parser.columns is not None or any(map(is_json, top)):
        return
    if "\ufffd" in top[0]:
        raise wrong_encoding(path, encoding)
    mapping = layout.parser.mapping
    raise UserError(
        f"{name_of(path)} has no header with {', '.join(mapping.own_names.values())}, which "
        f"{mapping.setting} names; it starts with {quote(top[0], 200)}. Mend the names, or map by position"
    )
