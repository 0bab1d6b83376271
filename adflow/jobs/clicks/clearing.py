"""`days clear`: which of a day's records count as never sent, and when the sums have followed.

1. Shard 0 gives the request the day's next number, and passes it on to every shard.
2. There `route` notes a cut in each of its input partitions, and drops the day's records that lie before it.
   Clicks, their copies and marks travel with the number, so those from before the cut are known anywhere.
3. `screen` takes the stored clicks out of the sums, and deletes all that came of them: see `passes.py`.
4. Every shard sends every other a marker behind its changes to the sums, and a second one behind what
   `count` has made of those. A shard that has all the second markers is done.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from adflow.engine.access.audit import Entry, Origin, in_order
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH
from adflow.engine.intake import CLEARED_INPUT, INPUT_LOGS
from adflow.engine.rejects import DAY_INTAKE, add_to_day, add_to_intake
from adflow.engine.state.shard import Rows, View
from adflow.engine.state.table import join_key, split_key
from adflow.engine.topology import POSITIONS
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.changes import moved
from adflow.jobs.clicks.tables import CLEARS, DAY_MAPPINGS, HELD_CHANGES


class Request(TypedDict):
    # A repeat of an id for the same day does nothing.
    id: str
    origin: Origin
    topic: str
    # Empty if the broker has no ids.
    topic_id: str
    # The end offset of each of the topic's partitions, in order.
    ends: list[int]
    # Shard 0 adds it.
    number: NotRequired[int]


REQUESTS: Channel[Request] = Channel("route", "clears")
# An item is the key of a row of `clears`, and 0 for a first marker or 1 for a second.
MARKERS: Channel[tuple[str, int]] = Channel("route", "clear_markers")

# A clear's steps on one shard. The day takes new clicks again from `bans` on, and `route` does the last two.
_TABLES = ("click_marks", "click_fields", "watched", "user_ads", "offences", "rule_offences")
STEPS = ("clicks", *_TABLES, "bans", "count", "rank", None)

_SOURCE = "route"


@dataclass
class _Index:
    # By day, how often it has been cleared.
    numbers: dict[str, int]
    # The rows of `clears` that have a step left, oldest first for each day.
    running: dict[str, dict[str, Any]]


def _index(batch: Batch) -> _Index:
    def load() -> _Index:
        rows = dict(batch.rows(CLEARS).scan())
        numbers = {day: int(number) for day, number in map(split_key, rows)}
        return _Index(numbers, {key: row for key, row in rows.items() if row["step"]})

    return batch.shard.remember(CLEARS.name, load)


def times_cleared(batch: Batch, day: str) -> int:
    return _index(batch).numbers.get(day, 0)


def running_before(batch: Batch, step: str) -> dict[str, dict[str, Any]]:
    """The rows of the clears that have not reached this step here."""
    rows = _index(batch).running.items()
    return {key: row for key, row in rows if STEPS.index(row["step"]) < STEPS.index(step)}


def days_being_emptied(batch: Batch) -> set[str]:
    return {split_key(key)[0] for key in running_before(batch, "bans")}


def finish_step(batch: Batch, key: str, row: dict[str, Any]) -> None:
    row |= {"step": STEPS[STEPS.index(row["step"]) + 1], "after": ""}
    batch.rows(CLEARS).put(key, row)
    if row["step"] in ("count", "rank"):
        batch.broadcast(MARKERS, [(key, int(row["step"] == "rank"))])
        batch.shard.wake_ms[_SOURCE] = 0
    elif row["step"] is None:
        del _index(batch).running[key]


def name_of(key: str) -> str:
    """The cause under which the audit counts what a clear has moved."""
    return " ".join(["clear", *split_key(key)])


def count_removed(batch: Batch, day: str, records: int) -> None:
    add_to_intake(batch.shard, _SOURCE, removed=records)
    add_to_day(batch.shard, _SOURCE, day, removed=records)


def can_clear(view: View, day: str) -> bool:
    """On shard 0: whether the day has not begun to close. One with no clicks yet may have some in Kafka."""
    entry = view.rows(CALENDAR).get(join_key("clicks", day), {"step": "open"})
    closed_through = [split_key(key)[1] for key, _ in view.rows(CLOSED_THROUGH).scan("clicks")]
    return bool(entry["step"] == "open") and day > max(closed_through, default="")


def follow_clears(batch: Batch) -> None:
    """The work of `route`, before it reads the round's records."""
    if batch.woken:
        _pass_markers_on(batch)
    for day, requests in batch.received(REQUESTS).items():
        for request in requests:
            if "number" in request:
                _begin(batch, day, request)
            elif can_clear(batch, day) and key_of(batch, day, request["id"]) is None:
                _accept(batch, day, request)
    for key, marker in batch.received(MARKERS).get("", ()):
        row = _index(batch).running[key]
        row["markers"][marker] += 1
        batch.rows(CLEARS).put(key, row)
        # The messages ahead of the marker may be in this very round, so it counts only in the next.
        batch.wake_at(batch.now_ms)


def key_of(view: View, day: str, id_: str) -> str | None:
    return next((key for key, row in view.rows(CLEARS).scan(day) if row["id"] == id_), None)


def _accept(batch: Batch, day: str, request: Request) -> None:
    """The calendar is on this shard too, so a command to close the day can only come behind this one."""
    numbered: Request = {**request, "number": times_cleared(batch, day) + 1}
    for shard in range(1, batch.settings.partitions):
        batch.send(REQUESTS, shard, [numbered], day)
    _begin(batch, day, numbered)
    # The day stays open for as long as if its first click had only just come.
    if entry := batch.rows(CALENDAR).get(key := join_key("clicks", day)):
        batch.rows(CALENDAR).put(key, entry | {"since_ms": max(entry["since_ms"], batch.now_ms)})


def _begin(batch: Batch, day: str, request: Request) -> None:
    index, key = _index(batch), join_key(day, f"{request['number']:06}")
    row = {"id": request["id"], **request["origin"], "step": STEPS[0], "after": "", "markers": [0, 0]}
    batch.rows(CLEARS).put(key, row)
    index.numbers[day], index.running[key] = request["number"], row
    _cut_input(batch, day, request)
    batch.rows(DAY_MAPPINGS).update({mapping: None for mapping, _ in batch.rows(DAY_MAPPINGS).scan(day)})
    # The day's duplicates are removed too, and its rejects will be if they are replayed.
    before = batch.rows(DAY_INTAKE).get(join_key(_SOURCE, day), {})
    duplicates, waiting, removed = (before.get(name, 0) for name in ("duplicate", "waiting", "removed"))
    earlier = {f"removed by {request['number'] - 1}": removed, "removed": -removed}
    add_to_day(batch.shard, _SOURCE, day, duplicate=-duplicates, waiting=-waiting, cleared=waiting, **earlier)
    add_to_intake(batch.shard, _SOURCE, duplicate=-duplicates)
    count_removed(batch, day, duplicates)
    batch.shard.wake_ms["screen"] = batch.shard.wake_ms["judge"] = 0


def _cut_input(batch: Batch, day: str, request: Request) -> None:
    """Records that came while the request was on its way may have been passed on, so those go as well."""
    key, cuts = join_key(_SOURCE, request["topic"]), {}
    logs = batch.rows(INPUT_LOGS).get(key, {})
    # The round's own rows already count the records that it is about to read.
    positions, earlier_logs = (
        Rows(table, batch.shard.store).get(key, {}) for table in (POSITIONS, INPUT_LOGS)
    )
    ends = {str(number): end for number, end in enumerate(request["ends"])}
    for partition in sorted(ends.keys() | positions.keys()):
        if int(partition) % batch.settings.partitions != batch.shard.index:
            continue
        log = logs.get(partition, {})
        rewinds = log.get("rewinds", [])
        # An offset says nothing about a log that has been replaced since.
        is_same_topic = log.get("topic_id", "") in ("", request["topic_id"])
        is_same_log = rewinds == earlier_logs.get(partition, {}).get("rewinds", [])
        end = ends.get(partition, 0) if is_same_topic else 0
        position = positions.get(partition, 0) if is_same_log else rewinds[-1]
        cuts[partition] = [len(rewinds), max(end, position)]
    batch.rows(CLEARED_INPUT).put(join_key(key, day), cuts)


def _pass_markers_on(batch: Batch) -> None:
    shards = batch.settings.partitions
    for key, row in list(_index(batch).running.items()):
        if row["step"] == "rank" and row["markers"][1] == shards:
            finish_step(batch, key, row)
        elif row["step"] == "count" and row["markers"][0] == shards:
            if any(batch.rows(HELD_CHANGES).scan()):
                batch.wake_at(batch.now_ms)
            else:
                finish_step(batch, key, row)


def is_clearing(view: View) -> bool:
    return any(row["step"] for _, row in view.rows(CLEARS).scan())


def removed_by(view: View, key: str) -> int:
    """This shard's share of the records that a clear has removed so far."""
    day, number = split_key(key)
    counters = view.rows(DAY_INTAKE).get(join_key(_SOURCE, day), {})
    return int(counters.get(f"removed by {int(number)}", counters.get("removed", 0)))


def audit_entries(view: View, after: str) -> list[Entry]:
    return in_order(_entries(view), after)


def _entries(view: View) -> Iterator[Entry]:
    for key, row in view.rows(CLEARS).scan():
        figures = moved(view, name_of(key))
        yield Entry(
            **{name: row[name] for name in ("time_ms", "actor", "reason", "id")},
            action="clear_day",
            target=split_key(key)[0],
            detail="The day's clicks so far were removed, with their offences.",
            taken_back=figures["taken_back"],
            restored=figures["restored"],
            settled=row["step"] is None,
            clicks=removed_by(view, key) + figures["restored"],
            amount=as_money(figures["restored_amount"] - figures["taken_back_amount"]),
        )
