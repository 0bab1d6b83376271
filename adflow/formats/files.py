"""Files as people save them, to chunks of rows."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from adflow.errors import UserError
from adflow.formats.header import MAX_TITLE_LINES, apply_header, find_header, is_title
from adflow.formats.lines import Block, name_of, open_text, read_blocks, wrong_encoding
from adflow.formats.record import MAX_RECORD_BYTES, is_json
from adflow.formats.records import Layout
from adflow.formats.rejects import quote
from adflow.formats.schema import Chunk, Field, Row, Schema
from adflow.settings import Settings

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

    def parse(block: Block) -> Iterator[Chunk]:
        if block.lines:
            yield layout.parse(source, None, block.numbers, block.lines, now_ms)

    blocks = read_blocks(path, encoding, on_progress)
    first = next(blocks, Block([], []))
    header = find_header(layout.parser, first.lines)
    if header is None:
        if layout.parser.columns is None:
            _require_json(first.lines[: MAX_TITLE_LINES + 1], layout, path, encoding)
        for block in chain([first], blocks):
            yield from parse(block)
        return
    above = first.cut(0, header.position)
    yield from parse(above.keep([not is_title(layout.parser, header, line, now_ms) for line in above.lines]))
    apply_header(layout.parser, header, source)
    # Files that were joined end to end repeat it.
    repeats = {mark + first.lines[header.position] for mark in (b"", "\ufeff".encode())}
    for block in chain([first.cut(header.position + 1)], blocks):
        if any(repeat in block.lines for repeat in repeats):
            block = block.keep([line not in repeats for line in block.lines])
        yield from parse(block)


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
    return list(dict.fromkeys(user for _, (user,) in _read_all(path, _IDS, encoding)))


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


def _require_json(top: list[bytes], layout: Layout, path: str | Path, encoding: str) -> None:
    texts = [line.decode(errors="replace") for line in top]
    if not texts or any(map(is_json, texts)):
        return
    if "\ufffd" in texts[0]:
        raise wrong_encoding(path, encoding)
    mapping = layout.parser.mapping
    raise UserError(
        f"{name_of(path)} has no header with {', '.join(mapping.own_names.values())}, which "
        f"{mapping.setting} names; it starts with {quote(texts[0], 200)}. Mend the names, or map by position"
    )
