"""`days clear`: which of a day's records count as never sent, and when the sums have followed.

A clear is of one input. For clicks it goes like this:

1. Shard 0 gives the request the day's next number, and passes it on to every shard.
2. There `route` notes a cut in each of its input partitions, and drops the day's records that lie before it.
   Clicks, their copies and marks travel with the number, so those from before the cut are known anywhere.
3. `screen` takes the stored clicks out of the sums, and deletes all that came of them: see `passes.py`.
4. Every shard sends every other a marker behind its changes to the sums, and a second one behind what
   `count` has made of those. A shard that has all the second markers is done.

Impressions and conversions are numbered and cut in the same way, and `events.py` removes them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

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

Input = Literal["clicks", "impressions", "conversions"]


class Request(TypedDict):
    # A repeat of an id for the same day and input does nothing.
    id: str
    input: Input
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

# A clear's steps on one shard. In `count` and `rank`, `route` waits for the first markers and for the second.
_TABLES = ("click_marks", "click_fields", "watched", "user_ads", "offences", "rule_offences")
_STEPS: dict[str, tuple[str | None, ...]] = {
    # The day takes new clicks again from `bans` on.
    "clicks": ("clicks", *_TABLES, "bans", "count", "rank", None),
    "impressions": ("held", "count", "sums", "rank", None),
    "conversions": ("stored", None),
}
# The agents that do the other steps.
_AGENTS = {
    "clicks": ("screen", "judge"),
    "impressions": ("impressions", "count_impressions"),
    "conversions": ("conversions",),
}


@dataclass
class _Index:
    # By day and input, how often it has been cleared.
    numbers: dict[tuple[str, str], int]
    # The rows of `clears` that have a step left, oldest first for each day.
    running: dict[str, dict[str, Any]]


def _index(batch: Batch) -> _Index:
    def load() -> _Index:
        rows = dict(batch.rows(CLEARS).scan())
        numbers = {(day, input_): int(number) for day, input_, number in map(split_key, rows)}
        return _Index(numbers, {key: row for key, row in rows.items() if row["step"]})

    return batch.shard.remember(CLEARS.name, load)


def _input_of(key: str) -> str:
    return split_key(key)[1]


def _source_of(input_: str) -> str:
    """The agent that reads the input's topic."""
    return "route" if input_ == "clicks" else input_


def times_cleared(batch: Batch, day: str, input_: Input = "clicks") -> int:
    return _index(batch).numbers.get((day, input_), 0)


def running(batch: Batch, input_: Input) -> dict[str, dict[str, Any]]:
    """The rows of the input's clears that have a step left here."""
    return {key: row for key, row in _index(batch).running.items() if _input_of(key) == input_}


def running_before(batch: Batch, step: str) -> dict[str, dict[str, Any]]:
    """The rows of the clears of clicks that have not reached this step here."""
    order = _STEPS["clicks"].index
    return {key: row for key, row in running(batch, "clicks").items() if order(row["step"]) < order(step)}


def days_being_emptied(batch: Batch) -> set[str]:
    return {split_key(key)[0] for key in running_before(batch, "bans")}


def finish_step(batch: Batch, key: str, row: dict[str, Any]) -> None:
    steps = _STEPS[_input_of(key)]
    row |= {"step": steps[steps.index(row["step"]) + 1], "after": ""}
    batch.rows(CLEARS).put(key, row)
    _wake_agents(batch, key)
    if row["step"] in ("count", "rank"):
        batch.broadcast(MARKERS, [(key, int(row["step"] == "rank"))])
    elif row["step"] is None:
        del _index(batch).running[key]


def _wake_agents(batch: Batch, key: str) -> None:
    batch.shard.wake_ms.update(dict.fromkeys(_AGENTS[_input_of(key)], 0))


def name_of(key: str) -> str:
    """The cause under which the audit counts what a clear has moved."""
    return " ".join(["clear", *split_key(key)])


def count_removed(batch: Batch, day: str, records: int, input_: Input = "clicks") -> None:
    add_to_intake(batch.shard, _source_of(input_), removed=records)
    add_to_day(batch.shard, _source_of(input_), day, removed=records)


def can_clear(view: View, day: str, input_: Input) -> bool:
    """On shard 0: whether the day has not begun to close. One with no clicks yet may have some in Kafka.

    Conversions are never late, so those of any day can be replaced.
    """
    entry = view.rows(CALENDAR).get(join_key("clicks", day), {"step": "open"})
    closed_through = [split_key(key)[1] for key, _ in view.rows(CLOSED_THROUGH).scan("clicks")]
    is_open = bool(entry["step"] == "open") and day > max(closed_through, default="")
    return is_open or input_ == "conversions"


def follow_clears(batch: Batch) -> None:
    """The work of `route`, before any source reads the round's records."""
    if batch.woken:
        _pass_markers_on(batch)
    for day, requests in batch.received(REQUESTS).items():
        for request in requests:
            input_ = request["input"]
            if "number" in request:
                _begin(batch, day, request)
            elif can_clear(batch, day, input_) and key_of(batch, day, input_, request["id"]) is None:
                _accept(batch, day, request)
    for key, marker in batch.received(MARKERS).get("", ()):
        row = _index(batch).running[key]
        row["markers"][marker] += 1
        batch.rows(CLEARS).put(key, row)
        # The messages ahead of the marker may be in this very round, so it counts only in the next.
        batch.wake_at(batch.now_ms)


def key_of(view: View, day: str, input_: Input, id_: str) -> str | None:
    return next((key for key, row in view.rows(CLEARS).scan(day, input_) if row["id"] == id_), None)


def _accept(batch: Batch, day: str, request: Request) -> None:
    """The calendar is on this shard too, so a command to close the day can only come behind this one."""
    numbered: Request = {**request, "number": times_cleared(batch, day, request["input"]) + 1}
    for shard in range(1, batch.settings.partitions):
        batch.send(REQUESTS, shard, [numbered], day)
    _begin(batch, day, numbered)
    # The day stays open for as long as if its first click had only just come.
    entry = batch.rows(CALENDAR).get(key := join_key("clicks", day))
    if entry and request["input"] != "conversions":
        batch.rows(CALENDAR).put(key, entry | {"since_ms": max(entry["since_ms"], batch.now_ms)})


def _begin(batch: Batch, day: str, request: Request) -> None:
    input_, number = request["input"], request["number"]
    index, key, source = _index(batch), join_key(day, input_, f"{number:06}"), _source_of(input_)
    row = {
        "id": request["id"],
        **request["origin"],
        "step": _STEPS[input_][0],
        "after": "",
        "markers": [0, 0],
    }
    batch.rows(CLEARS).put(key, row)
    index.numbers[day, input_], index.running[key] = number, row
    _cut_input(batch, day, request)
    if input_ == "clicks":
        batch.rows(DAY_MAPPINGS).update({mapping: None for mapping, _ in batch.rows(DAY_MAPPINGS).scan(day)})
    # The day's duplicates are removed too, and its rejects will be if they are replayed.
    before = batch.rows(DAY_INTAKE).get(join_key(source, day), {})
    duplicates, waiting, removed = (before.get(name, 0) for name in ("duplicate", "waiting", "removed"))
    earlier = {f"removed by {number - 1}": removed, "removed": -removed}
    add_to_day(batch.shard, source, day, duplicate=-duplicates, waiting=-waiting, cleared=waiting, **earlier)
    add_to_intake(batch.shard, source, duplicate=-duplicates)
    count_removed(batch, day, duplicates, input_)
    _wake_agents(batch, key)


def _cut_input(batch: Batch, day: str, request: Request) -> None:
    """Records that came while the request was on its way may have been passed on, so those go as well."""
    key, cuts = join_key(_source_of(request["input"]), request["topic"]), {}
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
    """A shard sends itself its markers too, so it has them all only once it has reached their step."""
    shards = batch.settings.partitions
    for key, row in list(_index(batch).running.items()):
        if row["step"] == "rank" and row["markers"][1] == shards:
            finish_step(batch, key, row)
        elif row["step"] == "count" and row["markers"][0] == shards:
            if _input_of(key) == "clicks" and any(batch.rows(HELD_CHANGES).scan()):
                batch.wake_at(batch.now_ms)
            else:
                finish_step(batch, key, row)


def is_clearing(view: View, input_: str = "clicks") -> bool:
    return any(row["step"] and _input_of(key) == input_ for key, row in view.rows(CLEARS).scan())


def removed_by(view: View, key: str) -> int:
    """This shard's share of the records that a clear has removed so far."""
    day, input_, number = split_key(key)
    counters = view.rows(DAY_INTAKE).get(join_key(_source_of(input_), day), {})
    return int(counters.get(f"removed by {int(number)}", counters.get("removed", 0)))


def audit_entries(view: View, after: str) -> list[Entry]:
    return in_order(_entries(view), after)


def _entries(view: View) -> Iterator[Entry]:
    for key, row in view.rows(CLEARS).scan():
        day, input_, _ = split_key(key)
        figures, is_of_clicks = moved(view, name_of(key)), input_ == "clicks"
        yield Entry(
            **{name: row[name] for name in ("time_ms", "actor", "reason")},
            id=name_of(key),
            action="clear_day",
            target=day,
            detail=f"The day's {input_} so far were removed{', with their offences' * is_of_clicks}.",
            taken_back=figures["taken_back"],
            restored=figures["restored"],
            settled=row["step"] is None,
            clicks=removed_by(view, key) + figures["restored"] if is_of_clicks else 0,
            amount=as_money(figures["restored_amount"] - figures["taken_back_amount"]),
        )
