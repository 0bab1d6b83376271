"""A day's resource rows, which of them an event takes, and the record that they make.

A row is stored as a line of cells: its key, its time, its file, a number that grows with later arrivals, its
`enodeb_id`, and the user's own columns as JSON. So lines sort by key and time, and among those of one key and
time the greatest is the one that wins: the later file by name, and then the row that came later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby, product
from typing import Any

import orjson

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.dates import DAY_MS, day_of, next_day, start_of
from adflow.engine.days.day_state import admit, day_states, read_day_states
from adflow.engine.state.blocks import lines_of, scan_lines
from adflow.engine.state.migrations import Step
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import own_json
from adflow.jobs.enrichment.runs import BLOCK_LINES, TIME_DIGITS, Runs, key_of, winners
from adflow.lazy import pl

# A resource row matches events for this long after its own time.
_WINDOW_MS = DAY_MS
# Numbers start here so that all have as many digits, and sort as text.
_FIRST_NUMBER = 10**12

_blocks = partial(Table, sharded_by=Spread.LOCAL, is_binary=True, weigh=lambda block: BLOCK_LINES)
_BLOCK_KEY = ("day", "run", "int_id", "time")
BLOCKS = _blocks("resource_blocks", ".", _BLOCK_KEY, "Resource rows in order, from this one.", Retention.OPEN)
LAST_BLOCKS = _blocks(
    "last_resource_blocks",
    "\x0e",
    _BLOCK_KEY,
    "Each key's last row of a closed day, if the next day had no record yet.",
    Retention.HISTORY,
)
JOIN_STATE = Table(
    "join_state",
    "8",
    ("part",),
    "The queue of waiting events, how many events have left, and the number of the last rows.",
    sharded_by=Spread.LOCAL,
)

# To the shard of the key: frames of `int_id`, `time`, `enodeb_id` and `own`, about the file of that name.
RESOURCE_ROWS: Channel[str] = Channel("join", "row_frames")
# Formats 1 and 2 sent a key and a version of its row, which is [time, file, enodeb_id] and any own columns.
VERSIONS: Channel[tuple[str, Row]] = Channel("join", "rows")


def take_rows(batch: Batch) -> None:
    for day, versions in batch.received(VERSIONS).items():
        admit(batch, day)
        numbered = enumerate(versions, _next_numbers(batch, len(versions)))
        _runs(batch, BLOCKS, day).add(winners([_as_line(*item, number) for number, item in numbered]))
    for day, file, rows in batch.received_frames(RESOURCE_ROWS):
        store(batch, day, file, rows)


def store(batch: Batch, day: str, file: str, rows: pl.DataFrame) -> None:
    """Keep the rows until the day closes."""
    admit(batch, day)
    rows = rows.unique(["int_id", "time"], keep="last")
    cells = (pl.lit(file), pl.lit(_next_numbers(batch, 1)), pl.col("enodeb_id", "own").fill_null(""))
    lines = rows.select(pl.concat_str(_stamps(0), *cells, separator="\t").sort())
    _runs(batch, BLOCKS, day).add(lines.to_series().to_list())


def merge_a_page(batch: Batch) -> bool:
    """Merge a page of one day's runs, unless they are being deleted. Gives whether more is left to merge."""
    states = {BLOCKS: "open", LAST_BLOCKS: "closed"}
    due = [
        runs
        for (table, day), runs in _in_memory(batch).items()
        if not runs.is_merged and day_states(batch)[day] == states[table]
    ]
    if due:
        due[0].merge(batch.page_rows)
        batch.wake_at(batch.now_ms)
    return not all(runs.is_merged for runs in due)


def enrich(own_columns: Sequence[str], batch: Batch, events: pl.DataFrame) -> tuple[list[bytes], list[bool]]:
    """Each event's record, and whether it has a row. `own_columns` are those of the resource rows."""
    cells = pl.Series(_match(batch, events)).str.split_exact("\t", 5).struct.unnest()
    records, is_matched, own = events.hstack(cells).select(_results()).get_columns()
    if not own_columns and events["own"].null_count() == own.null_count() == len(events):
        return records.to_list(), is_matched.to_list()

    @cache
    def ending(of_event: str | None, of_row: str | None) -> bytes:
        own = orjson.loads(of_event or "{}") | dict.fromkeys(own_columns) | orjson.loads(of_row or "{}")
        return b"," + orjson.dumps(own)[1:] if own else b"}"

    pairs = zip(records.to_list(), map(ending, events["own"].to_list(), own.to_list()), strict=True)
    return [record[:-1] + end for record, end in pairs], is_matched.to_list()


@cache
def _results() -> list[pl.Expr]:
    """From an event and its line's cells: the record, whether there is a row, and that row's own columns."""
    _, time, file, _, enodeb_id, own = (pl.col(f"field_{at}") for at in range(6))
    key = pl.struct("int_id").struct.json_encode().str.strip_suffix("}")
    rest = pl.struct(
        enodeb_id=pl.when(enodeb_id != "").then(enodeb_id),
        mro_timestamp="time",
        res_timestamp=pl.when(file.is_not_null()).then(time.cast(pl.Int64)),
    ).struct.json_encode()
    record = pl.format('{},"rsrp":{},{}', key, pl.col("rsrp").fill_null("null"), rest.str.strip_prefix("{"))
    return [record.cast(pl.Binary), file.is_not_null(), pl.when(own != "").then(own)]


def _match(batch: Batch, events: pl.DataFrame) -> list[str]:
    """For each event, the newest line of its key with event - 24 h < time <= event, or else a bare stamp."""
    zone, keys, times = batch.settings.zone, events["int_id"].to_list(), events["time"].to_list()
    first, last = day_of(min(times) - _WINDOW_MS + 1, zone), day_of(max(times), zone)
    # Every line that is too old, or has another key, is below the stamp that an event starts with.
    bounds = events.select(low=_stamps(1 - _WINDOW_MS), high=_stamps(1))
    lines, stamps = bounds["low"].to_list(), bounds["high"].to_list()
    days = [day for day, state in day_states(batch).items() if first <= day <= last and state != "expired"]
    for day, table in product(sorted(days, reverse=True), (BLOCKS, LAST_BLOCKS)):
        if (runs := _runs(batch, table, day)).is_empty:
            continue
        start_ms, end_ms = start_of(day, zone), start_of(next_day(day), zone)
        end, until_ms = _stamp("", end_ms), end_ms + _WINDOW_MS
        # The events that this day can serve, and that have no line of a later day.
        asking = [
            at for at, ms in enumerate(times) if start_ms <= ms < until_ms and lines[at] < keys[at] + end
        ]
        for at, line in zip(asking, runs.last_before([stamps[at] for at in asking]), strict=True):
            if line > lines[at]:
                lines[at] = line
    return lines


def carry_over(batch: Batch, table: Table, blocks: list[tuple[str, Any]]) -> None:
    """A closing day hands each key's last row to the later days that it still serves.

    A key whose rows lie in several pages hands on one of each, of which events take the newest.
    """
    day, zone = split_key(blocks[0][0])[0], batch.settings.zone
    lines = sorted(lines_of(block for _, block in blocks)) if table is BLOCKS else []
    serving, later = list({key_of(line): line for line in lines}.values()), day
    while serving:
        later = next_day(later)
        since = _stamp("", start_of(later, zone) - _WINDOW_MS + 1)
        serving = [line for line in serving if line > key_of(line) + since]
        if later not in day_states(batch):
            # Storing them under a day with no record would open that day, which would then close too soon.
            _runs(batch, LAST_BLOCKS, day).add(serving)
        elif day_states(batch)[later] == "open":
            _runs(batch, BLOCKS, later).add(serving)
    batch.wake_at(batch.now_ms)


def free_memory(batch: Batch, day: str) -> None:
    """Drop every day's index of blocks. Those of the open days are read again when they are needed."""
    _in_memory(batch).clear()


def _runs(batch: Batch, table: Table, day: str) -> Runs:
    if (table, day) not in (known := _in_memory(batch)):
        known[table, day] = Runs(batch.rows(table), day)
    return known[table, day]


def _in_memory(batch: Batch) -> dict[tuple[Table, str], Runs]:
    return batch.remember("runs", dict)


@cache
def _stamps(later_ms: int) -> pl.Expr:
    time = (pl.col("time") + later_ms).cast(pl.String).str.zfill(TIME_DIGITS)
    return pl.concat_str("int_id", time, separator="\t")


def _stamp(key: str, time_ms: int) -> str:
    return f"{key}\t{time_ms:0{TIME_DIGITS}}"


def _next_numbers(batch: Batch, count: int) -> int:
    """Reserve so many numbers for new lines, and give the first. Migrated lines have the number 0."""
    last: int = batch.rows(JOIN_STATE).get("rows", _FIRST_NUMBER)
    batch.rows(JOIN_STATE).put("rows", last + count)
    return last + 1


# What `adflow table` shows, and what formats 1 and 2 stored: a row of versions for each key.


def _as_line(key: str, version: Row, number: int = 0) -> str:
    time_ms, file, enodeb_id, *_ = version
    cells = (file, str(number), enodeb_id or "", own_json(version) or "")
    return join_key(_stamp(key, time_ms), *cells)


def _as_version(line: str) -> Row:
    _, time, file, _, enodeb_id, own = split_key(line)
    return [int(time), file, enodeb_id or None, *([orjson.loads(own)] if own else [])]


def _show(table: Table, view: View, prefix: Sequence[str], after: str) -> Iterator[tuple[str, Any]]:
    after_day, _, after_key = after.partition("\t")
    wanted = "".join(f"{key}\t" for key in prefix[1:])
    for day in read_day_states(view, "join"):
        if day == (*prefix, day)[0] and day >= after_day:
            lines = scan_lines(view.rows(table), day, wanted, f"{after_key}\n" if day == after_day else "")
            for key, of_key in groupby(lines, key_of):
                versions = list({version[0]: version for version in map(_as_version, of_key)}.values())
                yield join_key(day, key), versions if table is BLOCKS else versions[-1]


RESOURCES = Table(
    "resources",
    "5",
    ("day", "int_id"),
    "[[time, file, enodeb_id]] in order of time, read from `resource_blocks`.",
    Retention.OPEN,
    sharded_by="int_id",
    derive=partial(_show, BLOCKS),
)
LAST_RESOURCES = Table(
    "last_resources",
    "c",
    ("day", "int_id"),
    "A key's last [time, file, enodeb_id] of a closed day, read from `last_resource_blocks`.",
    Retention.HISTORY,
    sharded_by="int_id",
    derive=partial(_show, LAST_BLOCKS),
)


def _to_blocks(old: Table, new: Table, batch: Batch, page: list[tuple[str, Any]]) -> None:
    """Turn old rows into lines. One that is an object only points to further rows with its versions."""
    by_day: dict[str, list[str]] = defaultdict(list)
    for row_key, row in page:
        day, key, *_ = split_key(row_key)
        versions = [row] if old is LAST_RESOURCES else row if isinstance(row, list) else []
        by_day[day] += [_as_line(key, version) for version in versions]
        batch.rows(old).delete(row_key)
    for day, lines in by_day.items():
        _runs(batch, new, day).add(winners(lines))
    if not page:
        _in_memory(batch).clear()


STEPS = [
    Step(3, old, partial(_to_blocks, old, new), weight=4)
    for old, new in [(RESOURCES, BLOCKS), (LAST_RESOURCES, LAST_BLOCKS)]
]
