"""Corrections to final days: how adjustments are stored, numbered and read. `api/adjust.py` works them out.

An adjustment is one row of `adjustments` and some frames, none of which ever changes. The frames are stored
first and only the row leads to them, so an adjustment is whole or absent. It is taken only if no other has
come since it was worked out, so two at once cannot credit one click twice. Nothing here names a user.

A credit or a reprice begins a chain: its undo, the undo of that, and so on. Each undo switches the chain off
or on again, and the chains that are on decide which clicks are credited and which terms hold.

    frame        for         columns
    clicks       a day       block, row: the clicks that it credits
    credited     a day       ad, publisher, clicks, with_cost, cost: the sums of those clicks
    terms        a day       ad, advertiser, campaign, name, cpc: the terms that it gives
    publishers   a day       ad, advertiser, campaign, name, publisher, clicks, micros: the change in net
    ads          a day       the same, summed over the publishers
    advertisers  all days    advertiser, clicks, micros

Money is in millionths. It is stored as text, since a sum may not fit into 64 bits.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypedDict

from adflow.engine.access.audit import Entry, in_order
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.frames import pack, unpack
from adflow.engine.job import agent
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.lazy import pl

Kind = Literal["credit", "reprice", "undo"]
FrameName = Literal["clicks", "credited", "terms", "publishers", "ads", "advertisers"]

# What a line of a bill is for.
LINE = ("ad", "advertiser", "campaign", "name")
_COLUMNS: dict[FrameName, tuple[str, ...]] = {
    "clicks": ("block", "row"),
    "credited": ("ad", "publisher", "clicks", "with_cost", "cost"),
    "terms": (*LINE, "cpc"),
    "publishers": (*LINE, "publisher", "clicks", "micros"),
    "ads": (*LINE, "clicks", "micros"),
    "advertisers": ("advertiser", "clicks", "micros"),
}
_NUMBERS = ("block", "row", "clicks", "with_cost")
_MONEY = ("cost", "micros")

_PART_CHARACTERS = 500_000
# This many lines fit into a row even if every name is as long as it may be.
_LINES_PER_ROW = 200


class Adjustment(TypedDict):
    """A row of `adjustments`."""

    number: int
    kind: Kind
    # The id of its request, and a random id under which its frames lie.
    id: str
    attempt: str
    time_ms: int
    actor: str | None
    reason: str
    # The days that were asked for, and those of them that it changed.
    first_day: str
    last_day: str
    days: list[str]
    # What it was to cover, in words.
    scope: str
    # The adjustment that an undo takes back.
    undoes: int | None
    # The credit or reprice with which its chain of undos began. Any other adjustment has its own number.
    origin: int
    clicks: int
    amount: str
    # How many rows of `adjustment_parts` it has.
    parts: int


ADJUSTMENTS = Table(
    "adjustments",
    "\x10",
    ("number",),
    "Each credit, reprice and undo: who made it, when and why, its days, and its clicks and amount.",
    sharded_by=Spread.FIRST_SHARD,
)
ADJUSTMENT_PARTS = Table(
    "adjustment_parts",
    "\x11",
    ("number", "attempt", "frame", "day", "part"),
    "An adjustment's clicks, terms and sums, as compressed columns in base64.",
    sharded_by=Spread.FIRST_SHARD,
)
ADJUSTMENT_LINES = Table(
    "adjustment_lines",
    "\x12",
    ("number", "day", "first"),
    "What an adjustment changed, for MySQL: lines of [ad, advertiser, campaign, name, clicks, millionths].",
    result=True,
    sharded_by=Spread.FIRST_SHARD,
)
ADJUSTMENT_PROGRESS = Table(
    "adjustment_progress",
    "\x13",
    ("part",),
    "The newest adjustment's number, and each [number, day] that `adjustment_lines` still lacks.",
    sharded_by=Spread.FIRST_SHARD,
)
_PROGRESS_KEY = "adjustments"

# To shard 0, the parts first. A part is (the adjustment's number, the rest of its key, its text).
PARTS: Channel[tuple[int, str, str]] = Channel("adjust", "parts")
REQUESTS: Channel[Adjustment] = Channel("adjust", "requests")


def number_key(number: int) -> str:
    return f"{number:08}"


# Frames.


def empty_frame(name: FrameName) -> pl.DataFrame:
    types = dict.fromkeys(_NUMBERS, pl.Int64()) | dict.fromkeys(_MONEY, pl.Int128())
    return pl.DataFrame(schema={column: types.get(column, pl.String()) for column in _COLUMNS[name]})


def as_stored(name: FrameName, frame: pl.DataFrame) -> pl.DataFrame:
    """The frame's columns with their stored types, sorted, so that equal frames are stored alike."""
    columns = [
        pl.col(column).cast(pl.Int64 if column in _NUMBERS else pl.String) for column in _COLUMNS[name]
    ]
    return frame.select(columns).sort(_COLUMNS[name])


def cut_into_parts(name: FrameName, day: str, stored: pl.DataFrame) -> Iterator[tuple[str, str]]:
    """The end of each part's key, and its text."""
    text = b64encode(pack(stored)).decode()
    for index, first in enumerate(range(0, len(text), _PART_CHARACTERS)):
        yield join_key(name, day, f"{index:04}"), text[first : first + _PART_CHARACTERS]


def to_frame(name: FrameName, text: str) -> pl.DataFrame:
    empty = empty_frame(name)
    return unpack(b64decode(text)).cast(empty.schema) if text else empty


# The agent.


@agent(PARTS, REQUESTS, tables=(ADJUSTMENTS, ADJUSTMENT_PARTS, ADJUSTMENT_LINES, ADJUSTMENT_PROGRESS))
def adjust(batch: Batch) -> None:
    """Number each credit, reprice and undo, unless another has come since it was worked out."""
    progress = _read_progress(batch)
    if not (batch.messages or progress["unwritten"]):
        return
    for number, key, text in batch.received(PARTS).get("", ()):
        if number > progress["newest"]:
            batch.rows(ADJUSTMENT_PARTS).put(join_key(number_key(number), key), text)
    for request in batch.received(REQUESTS).get("", ()):
        if request["number"] == progress["newest"] + 1 and _take(batch, request):
            progress["newest"] += 1
            progress["unwritten"] += [[request["number"], day] for day in request["days"]]
    lines = 0
    while progress["unwritten"] and lines < batch.page_rows:
        lines += _write_lines(batch, *progress["unwritten"].pop(0))
    if progress["unwritten"]:
        batch.wake_at(batch.now_ms)
    if progress != _read_progress(batch):
        batch.rows(ADJUSTMENT_PROGRESS).put(_PROGRESS_KEY, progress)


def _read_progress(view: View) -> dict[str, Any]:
    row = view.rows(ADJUSTMENT_PROGRESS).get(_PROGRESS_KEY, {"newest": 0, "unwritten": []})
    return {"newest": row["newest"], "unwritten": list(row["unwritten"])}


def _take(batch: Batch, request: Adjustment) -> bool:
    """Store the adjustment if all its parts are here, and delete those of other attempts at its number."""
    parts, number = batch.rows(ADJUSTMENT_PARTS), number_key(request["number"])
    keys = [key for key, _ in parts.scan(number)]
    others = [key for key in keys if split_key(key)[1] != request["attempt"]]
    if len(keys) - len(others) != request["parts"]:
        return False
    parts.update(dict.fromkeys(others))
    batch.rows(ADJUSTMENTS).put(number, request)
    return True


def _write_lines(batch: Batch, number: int, day: str) -> int:
    adjustment = batch.rows(ADJUSTMENTS).get(number_key(number))
    frame = to_frame("ads", adjustment_frame_part(batch, number, adjustment["attempt"], "ads", day))
    lines = frame.cast({"micros": pl.String}).rows()
    about = {name: adjustment[name] for name in ("kind", "time_ms", "actor", "reason")}
    for first in range(0, len(lines), _LINES_PER_ROW):
        key = join_key(number_key(number), day, f"{first:08}")
        batch.rows(ADJUSTMENT_LINES).put(key, about | {"lines": lines[first : first + _LINES_PER_ROW]})
    return len(lines)


# Reading.


def adjustments_part(view: View, days: list[str] | None) -> dict[str, Any]:
    """On shard 0: the newest number, and the adjustments that changed one of the days, or all of them."""
    every = [adjustment for _, adjustment in view.rows(ADJUSTMENTS).scan()]
    wanted = set(days or ())
    found = [adjustment for adjustment in every if days is None or wanted.intersection(adjustment["days"])]
    return {"newest": len(every), "adjustments": found}


def adjustment_frame_part(view: View, number: int, attempt: str, name: FrameName, day: str) -> str:
    parts = view.rows(ADJUSTMENT_PARTS).scan(number_key(number), attempt, name, day)
    return "".join(text for _, text in parts)


LOCAL_QUERIES = (adjustments_part, adjustment_frame_part)


def audit_entries(view: View, after: str) -> list[Entry]:
    entries = [
        Entry(
            **{name: row[name] for name in ("time_ms", "actor", "reason", "id", "clicks", "amount")},
            action=row["kind"],
            target=str(row["number"]),
            detail=f"From {row['first_day']} to {row['last_day']}: {row['scope']}.",
        )
        for _, row in view.rows(ADJUSTMENTS).scan()
    ]
    return in_order(entries, after)


@dataclass(frozen=True)
class Corrections:
    """The adjustments of some days as they stood at one moment. Later ones do not change what it gives."""

    cluster: Cluster
    # The number of the newest adjustment of any day, or 0.
    newest: int
    adjustments: list[Adjustment]

    @classmethod
    async def read(cls, cluster: Cluster, days: Collection[str] | None = None) -> Self:
        """By default those of all days."""
        found: dict[str, Any] = await cluster.ask(0, adjustments_part, None if days is None else list(days))
        return cls(cluster, found["newest"], found["adjustments"])

    @cached_property
    def in_force(self) -> list[Adjustment]:
        """The last adjustment of each chain that is on, in the order in which the chains began."""
        by_origin: dict[int, Adjustment] = {}
        for adjustment in self.adjustments:
            if by_origin.pop(adjustment["origin"], None) is None:
                by_origin[adjustment["origin"]] = adjustment
        return [by_origin[origin] for origin in sorted(by_origin)]

    async def credited(self, day: str) -> pl.DataFrame:
        """`block` and `row` of each of the day's clicks that is credited."""
        return await self.frames(self.in_force, "clicks", day)

    async def terms(self, day: str) -> pl.DataFrame:
        """`ad`, `advertiser`, `campaign`, `name` and `cpc` (as text) of each ad that is repriced on the day.

        Every other ad has the terms that the day closed with.
        """
        return (await self.frames(self.in_force, "terms", day)).unique("ad", keep="last")

    async def adjusted(self, day: str, by_publisher: bool = False) -> pl.DataFrame:
        """`micros`, the change in net, by `ad`, `advertiser`, `campaign`, `name` and perhaps `publisher`.

        A line whose changes add up to nothing is left out. A missing advertiser or publisher is `unknown`.
        """
        changes = await self.frames(self.adjustments, "publishers" if by_publisher else "ads", day)
        sums = (
            changes.lazy().drop("clicks").group_by(pl.exclude("micros")).sum().filter(pl.col("micros") != 0)
        )
        return await off_loop(sums.collect)

    async def frames(self, adjustments: Sequence[Adjustment], name: FrameName, day: str) -> pl.DataFrame:
        """These adjustments' frames of that name for the day, one after another."""
        frames = [empty_frame(name)]
        for each in adjustments:
            if not day or day in each["days"]:
                text = await self.cluster.ask(
                    0, adjustment_frame_part, each["number"], each["attempt"], name, day
                )
                frames.append(await off_loop(to_frame, name, text))
        return pl.concat(frames)
