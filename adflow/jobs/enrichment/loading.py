"""Takes in the pages of resource files, each line once however often and by whomever it is sent.

All go to one shard, whose order settles which line is the later. A sender announces its files with "begin",
sends each file's "pages", and then its "end". Every shard's join hears how far each file has got.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of, group_by_day
from adflow.engine.days.day_state import admit_input
from adflow.engine.frames import dump_all
from adflow.engine.rejects import Reject, count_records
from adflow.engine.state.table import join_key, split_key
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import KEY, OWN, TIME, VALUE, FilePage, unpack_reject
from adflow.jobs.enrichment.matching import as_versions
from adflow.jobs.enrichment.tables import (
    COUNTED,
    FILE_BEGIN,
    FILE_END,
    FILE_PAGES,
    FILE_STATES,
    FILES,
    RESOURCE_ROWS,
)

# A sender that has sent no page for this long counts as gone, and events stop waiting for its files.
SILENCE_MS = 60_000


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


def _take_page(batch: Batch, page: FilePage) -> None:
    name = page["name"]
    entry = _entry(batch, name)
    if entry.get("digest") != page["digest"] or not page["after"] <= entry["line"] < page["line"]:
        return
    items = [item for item in page["items"] if item[0] > entry["line"]]
    parsed = [item for item in items if item[1]]
    rejects = [unpack_reject(name, item) for item in items if not item[1]] + _send_rows(batch, name, parsed)
    _count_once(batch, page["digest"], [item[0] for item in items], rejects)
    progress = {
        "state": "loading",
        "line": page["line"],
        "rows": entry["rows"] + len(items) - len(rejects),
        "rejected": entry["rejected"] + len(rejects),
        "newest_ms": max([entry["newest_ms"], *(row[TIME] for _, row in parsed)]),
    }
    _publish(batch, name, entry | progress)


def _count_once(batch: Batch, digest: str, lines: Sequence[int], rejects: Sequence[Reject]) -> None:
    """Count the lines as read, unless a file with the same content has brought them before."""
    counted = batch.rows(COUNTED).get(digest, 0)
    if counted < lines[-1]:
        batch.rows(COUNTED).put(digest, lines[-1])
        new = sorted(
            (reject for reject in rejects if reject.offset > counted), key=lambda reject: reject.offset
        )
        count_records(batch, len(lines) - bisect_right(lines, counted), new)


def _end(batch: Batch, file: dict[str, Any]) -> None:
    """`line` is the file's last, or None if the sender gave up."""
    entry = _entry(batch, file["name"])
    if entry.get("digest") == file["digest"] and entry["state"] != "loaded":
        state = "loaded" if entry["line"] == file["line"] else "stopped"
        _publish(batch, file["name"], entry | {"state": state})


def _send_rows(batch: Batch, name: str, items: Sequence[Row]) -> list[Reject]:
    """Send each row to its key's shard, apart from the late ones, which are returned as rejects."""
    zone, closed = batch.settings.zone, set()
    for day, rows in group_by_day([row for _, row in items], TIME, zone).items():
        if admit_input(batch, day):
            batch.scatter(RESOURCE_ROWS, as_versions(name, rows), by=0, day=day)
        else:
            closed.add(day)
    if not closed:
        return []
    late = [(line, row, day) for line, row in items if (day := day_of(row[TIME], zone)) in closed]
    values = dump_all([_as_object(row) for _, row, _ in late])
    return [
        Reject(name, None, line, value, "late", f"{day} is final")
        for (line, _, day), value in zip(late, values, strict=True)
    ]


def _as_object(row: Row) -> dict[str, Any]:
    return dict(*row[OWN:], int_id=row[KEY], enodeb_id=row[VALUE], time=row[TIME])


def _entry(batch: Batch, name: str) -> dict[str, Any]:
    entry: dict[str, Any] = batch.rows(FILES).get(join_key(batch.stage, name), {})
    return entry


def _publish(batch: Batch, name: str, entry: dict[str, Any]) -> None:
    note_file(batch, name, entry)
    batch.broadcast(FILE_STATES, [(name, entry)])


def _timer(batch: Batch) -> dict[str, int]:
    # The timer is kept in memory, so that the sender gets the whole time again after a restart.
    return batch.remember("timer", lambda: {"heard_ms": batch.now_ms})
