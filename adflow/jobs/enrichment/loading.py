"""Cuts resource files into pages, and takes each line in once however often and by whomever it is sent.

All go to one shard, whose order settles which line is the later. A sender announces its files with "begin",
sends each file's "pages", and then its "end". Every shard's join hears how far each file has got.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import orjson

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.dates import frames_by_day
from adflow.engine.days.day_state import admit_input
from adflow.engine.frames import by_shard, cut, dump_all, pack_to_fit, unpack
from adflow.engine.rejects import Reject, count_records
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.formats.schema import Chunk, Row
from adflow.jobs.enrichment.layouts import fold_own, own_json
from adflow.jobs.enrichment.matching import RESOURCE_ROWS
from adflow.lazy import np, pl

FILES = Table(
    "resource_files",
    "7",
    ("stage", "name"),
    "How far the newest content of a file has loaded.",
    sharded_by=Spread.COPIED,
)
COUNTED = Table(
    "counted_lines",
    "9",
    ("digest",),
    "The last line of a file's content that was counted, under any name.",
    sharded_by=Spread.FIRST_SHARD,
)

LOADING_SHARD = 0
# Each item has the file's `name`, and the `digest` of its content and of the settings that it is read with.
FILE_BEGIN: Channel[dict[str, Any]] = Channel("load_resources", "begin")
# A page's `frame`, in base64, holds the lines beyond `after`, up to `line`.
FILE_PAGES: Channel[dict[str, Any]] = Channel("load_resources", "pages")
FILE_END: Channel[dict[str, Any]] = Channel("load_resources", "end")
# To every shard. An item is a file's name, and how far it has loaded.
FILE_STATES: Channel[tuple[str, dict[str, Any]]] = Channel("join", "files")

# A line of a page is a resource row, or else a reject with its value in base64.
_COLUMNS = ("line", "int_id", "enodeb_id", "time", "own", "reason", "detail", "value")
# The size of a page in memory; and as it is packed, which in base64 still fits into a Kafka record.
_PAGE_BYTES, _PACKED_BYTES = 1 << 20, 600_000
# This is a little more than a reject's report keeps, so that the report still marks the value as cut.
_REJECT_VALUE_BYTES = 65 * 1024

# A sender that has sent no page for this long counts as gone, and events stop waiting for its files.
SILENCE_MS = 60_000


def cut_pages(chunks: Iterable[Chunk]) -> Iterator[dict[str, Any]]:
    after = last = 0
    for chunk in (chunk for chunk in chunks if chunk.offsets):
        # Each line needs a number above the one before, but numbers start again in each file of an archive,
        # and JSON objects may share a line.
        steps = np.arange(len(chunk.offsets))
        numbers = np.maximum.accumulate(np.maximum(chunk.offsets - steps, last + 1)) + steps
        last = numbers[-1]
        rejects = [
            (numbers[index], None, reason, detail, _pack(chunk.values[index] or b""))
            for index, reason, detail in chunk.rejects
        ]
        rows = fold_own(chunk.frame).with_columns(line=numbers[np.array(chunk.accepted, int)])
        lines = pl.concat([_as_frame(rejects), rows], how="diagonal").sort("line")
        for part in cut(lines, len(lines) * _PAGE_BYTES // (int(lines.estimated_size()) + 1) + 1):
            for page, packed in pack_to_fit(part, _PACKED_BYTES):
                yield {"after": after, "line": page["line"][-1], "frame": b64encode(packed).decode()}
                after = page["line"][-1]


def _pack(value: bytes) -> str:
    end = _REJECT_VALUE_BYTES
    # A cut inside a character would make the reject report its text as bytes.
    while end < min(len(value), _REJECT_VALUE_BYTES + 3) and value[end] & 0xC0 == 0x80:
        end += 1
    return b64encode(value[:end]).decode()


def _as_frame(items: Sequence[Row]) -> pl.DataFrame:
    """An item is (line, row), or (line, None, reason, detail, value). Formats 1 and 2 sent pages of those."""
    lines = [
        (line, *row[:3], own_json(row), None, None, None) if row else (line, None, None, 0, None, *reject)
        for line, row, *reject in items
    ]
    types = {name: pl.Int64 if name in ("line", "time") else pl.String for name in _COLUMNS}
    return pl.DataFrame(lines, types, orient="row")


def take_messages(batch: Batch) -> None:
    """Handle the three channels in the order that their messages came."""
    handlers: dict[str, Callable[[Batch, Any], None]] = {
        FILE_BEGIN.kind: _begin,
        FILE_PAGES.kind: _take_page,
        FILE_END.kind: _end,
    }
    for message in batch.messages:
        if handle := handlers.get(message.kind):
            for item in message.items:
                handle(batch, item)
            _timer(batch)["heard_ms"] = batch.now_ms


def stop_silent_files(batch: Batch) -> None:
    if loading := loading_files(batch):
        deadline_ms = _timer(batch)["heard_ms"] + SILENCE_MS
        if batch.now_ms < deadline_ms:
            batch.wake_at(deadline_ms)
        else:
            for name in sorted(loading):
                _publish(batch, name, _entry(batch, name) | {"state": "stopped"})


def loading_files(batch: Batch) -> set[str]:
    """The files that have begun and not ended, as far as this stage knows."""

    def read() -> set[str]:
        entries = batch.rows(FILES).scan(batch.stage)
        return {split_key(key)[1] for key, entry in entries if entry["state"] == "loading"}

    return batch.remember("loading", read)


def note_file(batch: Batch, name: str, entry: dict[str, Any]) -> None:
    if entry["state"] == "loading":
        loading_files(batch).add(name)
    else:
        loading_files(batch).discard(name)
    batch.rows(FILES).put(join_key(batch.stage, name), entry)


def _begin(batch: Batch, file: dict[str, Any]) -> None:
    entry = _entry(batch, file["name"])
    if entry.get("digest") != file["digest"]:
        entry = {"digest": file["digest"], "line": 0, "rows": 0, "rejected": 0, "newest_ms": 0}
    state = "loaded" if entry.get("state") == "loaded" else "loading"
    _publish(batch, file["name"], entry | {"state": state, "stamp": file["stamp"]})


def _take_page(batch: Batch, page: dict[str, Any]) -> None:
    name = page["name"]
    entry = _entry(batch, name)
    if entry.get("digest") != page["digest"] or not page["after"] <= entry["line"] < page["line"]:
        return
    lines = unpack(b64decode(page["frame"])) if "frame" in page else _as_frame(page["items"])
    lines = lines.filter(pl.col("line") > entry["line"])
    unusable = lines.drop_nulls("reason")["line", "value", "reason", "detail"].rows()
    rejects = [Reject(name, None, line, b64decode(value), *why) for line, value, *why in unusable]
    rejects += _send_rows(batch, name, lines.drop_nulls("int_id").drop("reason", "detail", "value"))
    _count_once(batch, page["digest"], lines["line"], rejects)
    progress = {
        "state": "loading",
        "line": page["line"],
        "rows": entry["rows"] + len(lines) - len(rejects),
        "rejected": entry["rejected"] + len(rejects),
        "newest_ms": max(entry["newest_ms"], lines["time"].max()),
    }
    _publish(batch, name, entry | progress)


def _count_once(batch: Batch, digest: str, lines: pl.Series, rejects: Sequence[Reject]) -> None:
    """Count the lines as read, unless a file with the same content has brought them before."""
    counted = batch.rows(COUNTED).get(digest, 0)
    if counted < lines[-1]:
        batch.rows(COUNTED).put(digest, lines[-1])
        new = sorted((each for each in rejects if each.offset > counted), key=lambda each: each.offset)
        count_records(batch, int((lines > counted).sum()), new)


def _end(batch: Batch, file: dict[str, Any]) -> None:
    """End a file. Its `line` is the last one that was sent, or None if the sender gave up."""
    entry = _entry(batch, file["name"])
    if entry.get("digest") == file["digest"] and entry["state"] != "loaded":
        state = "loaded" if entry["line"] == file["line"] else "stopped"
        _publish(batch, file["name"], entry | {"state": state})


def _send_rows(batch: Batch, name: str, rows: pl.DataFrame) -> list[Reject]:
    """Send each row to its key's shard, apart from the late ones, which are returned as rejects."""
    late = []
    for day, of_day in frames_by_day(rows, "time", batch.settings.zone).items():
        if admit_input(batch, day):
            for shard, part in by_shard(of_day.drop("line"), of_day["int_id"], batch.settings.partitions):
                batch.send_frame(RESOURCE_ROWS, shard, name, part, day)
            continue
        objects = of_day.drop("line").to_dicts()
        values = dump_all([orjson.loads(each.pop("own") or "{}") | each for each in objects])
        for line, value in zip(of_day["line"], values, strict=True):
            late.append(Reject(name, None, line, value, "late", f"{day} is final"))
    return late


def _entry(batch: Batch, name: str) -> dict[str, Any]:
    entry: dict[str, Any] = batch.rows(FILES).get(join_key(batch.stage, name), {})
    return entry


def _publish(batch: Batch, name: str, entry: dict[str, Any]) -> None:
    note_file(batch, name, entry)
    batch.broadcast(FILE_STATES, [(name, entry)])


def _timer(batch: Batch) -> dict[str, int]:
    # The timer is kept in memory, so that the sender gets the whole time again after a restart.
    return batch.remember("timer", lambda: {"heard_ms": batch.now_ms})
