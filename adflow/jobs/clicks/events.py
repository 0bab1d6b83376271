"""Impressions and conversions: their agents and tables. Neither changes a verdict or a bill.

                            by ad
topic ─ impressions ─▶ count_impressions
topic ─ conversions

Impressions are only summed. Conversions are stored as they come, on the shard that read them, and
`api/events.py` joins them to the clicks when someone asks. So neither can depend on the order of arrival.

The agents exist even while their topics are not set, so that a setting may change while a day is closing.

`clearing.py` leads both through `days clear`. A sum cannot tell old impressions from new, so the new ones are
held until every shard has had the last of the old, and has emptied the day.
"""

from __future__ import annotations

from datetime import date, timedelta
from hashlib import blake2b
from itertools import islice
from math import ceil
from typing import Any
from zlib import crc32
from zoneinfo import ZoneInfo

import orjson

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel, replays
from adflow.engine.days.closer import CLOCK, DAY_NOTED
from adflow.engine.days.dates import DAY_MS, MINUTE_MS, next_day, start_of
from adflow.engine.days.day_state import CUTOFFS, DAY_STATES, day_states, set_day_state
from adflow.engine.frames import by_shard, concat, cut, sum_by
from adflow.engine.intake import queue_replays
from adflow.engine.job import Source, Stage, admit_any, agent
from adflow.engine.rejects import add_to_intake
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks import clearing
from adflow.jobs.clicks.click import CLICK, CONVERSION, IMPRESSION, pick
from adflow.jobs.clicks.count import keyed
from adflow.jobs.clicks.pricing import ads_version
from adflow.jobs.clicks.store import held_in, stored_days
from adflow.jobs.clicks.tables import CLEARS
from adflow.jobs.clicks.trend import hours_of
from adflow.lazy import np, pl
from adflow.settings import Settings

IMPRESSIONS = Table(
    "impressions",
    "{",
    ("day", "ad", "publisher"),
    "Impressions by local hour, which is known by its first minute since the epoch. Empty once cleared.",
    Retention.HISTORY,
    result=True,
    sharded_by="ad",
)
AD_IMPRESSIONS = Table(
    "ad_impressions",
    "\x17",
    ("day", "ad"),
    "An ad's impressions by local hour, for all publishers together.",
    Retention.HISTORY,
    sharded_by="ad",
)
HELD_IMPRESSIONS = Table(
    "held_impressions",
    "\x18",
    ("day", "number"),
    "Under a backlog or a clear: sums that `impressions` does not have yet, as compressed columns.",
    sharded_by=Spread.LOCAL,
    is_binary=True,
)
IMPRESSION_DAYS = Table(
    "impression_days",
    "\x19",
    ("day",),
    "For each day that closed while impressions were read: the version of the ads that it closed with.",
    Retention.HISTORY,
    sharded_by=Spread.FIRST_SHARD,
)
CONVERSIONS = Table(
    "conversions",
    "}",
    ("day", "arrival", "part"),
    "Some conversions that came together: [their times, the digests of their clicks' ids].",
    sharded_by=Spread.SUMMED,
)

# To the shard of the ad: frames of hour, ad, publisher and impressions.
SUMS: Channel[None] = Channel("count_impressions", "sums")

_KEYS = ["hour", "ad", "publisher"]
# In pages of rows: the sums after which no more held ones are sent in the same batch.
_SENT_PAGES = 5
_ROW_CONVERSIONS = 2000
_EXPIRY_CHECK_MS = 3_600_000


def digest_of(click_id: str) -> str:
    """What stands for a click's id in a conversion, and in the kept click of a user who is forgotten.

    It starts with the id's CRC-32, which is quick to work out for every click. Stored state depends on it.
    """
    encoded = click_id.encode()
    return f"{crc32(encoded):08x}{blake2b(encoded, digest_size=8).hexdigest()}"


def _state_of_clicks(view: View, day: str) -> str | None:
    """Every shard's `route` is told when a day closes or expires, even if it has read none of its clicks."""
    state: str | None = view.rows(DAY_STATES).get(join_key("route", day))
    return state


def _takes_impressions(batch: Batch, day: str) -> bool:
    """They close with the clicks. None starts the day's clock, since that could make clicks late."""
    return _state_of_clicks(batch, day) in (None, "open") and day > batch.rows(CUTOFFS).get(batch.stage, "")


def _has_sent(batch: Batch, day: str) -> bool:
    return not (held_in(batch, HELD_IMPRESSIONS).under(day) or clearing.running(batch, "impressions"))


def _mark_read(batch: Batch, day: str) -> None:
    if batch.shard.index == 0 and batch.settings.impression_topic:
        batch.rows(IMPRESSION_DAYS).put(day, {"ads": None})


def note_ads_version(batch: Batch, day: str) -> None:
    """As `count` closes the day. It stores no terms for an ad that had impressions but no click."""
    if batch.rows(IMPRESSION_DAYS).get(day):
        batch.rows(IMPRESSION_DAYS).put(day, {"ads": ads_version(batch)})


@agent(
    replays("impressions"), tables=(HELD_IMPRESSIONS, IMPRESSION_DAYS), settled=_has_sent, on_close=_mark_read
)
def impressions(batch: Batch) -> None:
    """Sum impressions by hour, ad and publisher, and send the sums to each ad's partition."""
    if not batch.settings.impression_topic:
        queue_replays(batch)
    held, clears = held_in(batch, HELD_IMPRESSIONS), clearing.running(batch, "impressions")
    for key, row in clears.items():
        if row["step"] == "held":
            _drop_held(batch, split_key(key)[0])
            clearing.finish_step(batch, key, row)
    is_due = held.is_due(batch) and not clears
    for day, frame in batch.frames.items():
        if day not in day_states(batch):
            set_day_state(batch, day, "open")
            batch.send(DAY_NOTED, 0, [batch.job], day)
        sums = _sum_by_hour(frame, day, batch.settings.zone)
        if batch.shard.is_backlogged or clears:
            held.add(sums, day)
        else:
            _send(batch, day, sums)
    # Many rounds' sums are added up before they are sent, so that each row is written less often.
    days, most_rows = dict[str, pl.DataFrame](), _SENT_PAGES * batch.page_rows
    while is_due and held.keys and sum(map(len, days.values())) < most_rows:
        for day, sums in held.take(3 * most_rows).items():
            days[day] = sum_by(concat([days[day], sums] if day in days else [sums]), _KEYS)
    for day, sums in days.items():
        _send(batch, day, sums)
    if held.keys and not clears:
        batch.wake_at(batch.now_ms)


def _drop_held(batch: Batch, day: str) -> None:
    while taken := held_in(batch, HELD_IMPRESSIONS).take(batch.page_rows, day):
        clearing.count_removed(batch, day, int(taken[day]["impressions"].sum()), "impressions")


def _sum_by_hour(frame: pl.DataFrame, day: str, zone: ZoneInfo) -> pl.DataFrame:
    starts = np.array([minutes.start for minutes in hours_of(day, zone).values()])
    hours = starts[starts.searchsorted(frame["time"].to_numpy() // MINUTE_MS, "right") - 1]
    ones = np.ones(len(frame), np.int64)
    return sum_by(frame.drop("time").with_columns(hour=hours, impressions=ones), _KEYS)


def _send(batch: Batch, day: str, sums: pl.DataFrame) -> None:
    for shard, part in by_shard(sums, sums["ad"], batch.settings.partitions):
        batch.send_frame(SUMS, shard, None, part, day)


@agent(SUMS, tables=(IMPRESSIONS, AD_IMPRESSIONS))
def count_impressions(batch: Batch) -> None:
    """Count impressions per day, hour, ad and publisher."""
    for day, _, sums in batch.received_frames(SUMS):
        _add_hours(batch, IMPRESSIONS, day, sums)
        _add_hours(
            batch, AD_IMPRESSIONS, day, sum_by(pick(sums, "hour", "ad", "impressions"), ["hour", "ad"])
        )
        add_to_intake(batch.shard, "impressions", counted=int(sums["impressions"].sum()))
    for key, row in clearing.running(batch, "impressions").items():
        if row["step"] == "sums":
            _empty_sums(batch, key, row)


def _empty_sums(batch: Batch, key: str, clear: dict[str, Any]) -> None:
    """A page of them. A row of `impressions` stays, since MySQL keeps the copy of one that is deleted."""
    day = split_key(key)[0]
    page = dict(islice(batch.rows(IMPRESSIONS).scan(day, after=clear["after"]), batch.page_rows))
    batch.rows(IMPRESSIONS).update({name: {} for name, hours in page.items() if hours})
    batch.rows(AD_IMPRESSIONS).update({join_key(*split_key(name)[:2]): None for name in page})
    removed = sum(sum(hours.values()) for hours in page.values())
    _note_page(batch, key, clear, "impressions", removed, max(page, default=""))


def _note_page(
    batch: Batch, key: str, clear: dict[str, Any], input_: clearing.Input, removed: int, last: str
) -> None:
    """A clear has removed so many counted records, up to the key `last`. With no key it is at the end."""
    add_to_intake(batch.shard, input_, counted=-removed)
    clearing.count_removed(batch, split_key(key)[0], removed, input_)
    if last:
        clear["after"] = last
        batch.rows(CLEARS).put(key, clear)
        batch.wake_at(batch.now_ms)
    else:
        clearing.finish_step(batch, key, clear)


def _add_hours(batch: Batch, table: Table, day: str, sums: pl.DataFrame) -> None:
    keys, hours, counts = keyed(table, day, sums, "hour", "impressions")
    distinct = list(dict.fromkeys(keys))
    rows = dict(zip(distinct, batch.rows(table).load_each(distinct, {}), strict=True))
    for name, hour, count in zip(keys, hours, counts, strict=True):
        row = rows[name] = rows[name] or {}
        row[str(hour)] = row.get(str(hour), 0) + count
    batch.rows(table).update(rows)


@agent(replays("conversions"), tables=(CONVERSIONS,))
def conversions(batch: Batch) -> None:
    """Store each conversion's time, and a digest of the click's id."""
    if not batch.settings.conversion_topic:
        queue_replays(batch)
    for day, frame in batch.frames.items():
        clears = clearing.times_cleared(batch, day, "conversions")
        for part in cut(frame, _ROW_CONVERSIONS):
            row = [part["time"].to_list(), list(map(digest_of, part["click"].to_list()))]
            # No two shards may use one key, as a repartition would add up their rows.
            name = f"{clears}-{batch.shard.index}-{blake2b(orjson.dumps(row), digest_size=8).hexdigest()}"
            batch.rows(CONVERSIONS).put(join_key(day, f"{batch.now_ms:013}", name), row)
        add_to_intake(batch.shard, "conversions", counted=len(frame))
        batch.wake_at(batch.now_ms + _EXPIRY_CHECK_MS)
    if batch.woken:
        for key, clear in clearing.running(batch, "conversions").items():
            _remove_conversions(batch, key, clear)
        _expire_conversions(batch)


def _remove_conversions(batch: Batch, key: str, clear: dict[str, Any]) -> None:
    """A page of them. The last part of a row's key starts with how often its day had been cleared."""
    day, _, number = split_key(key)
    page = dict(islice(batch.rows(CONVERSIONS).scan(day, after=clear["after"]), _page_of_conversions(batch)))
    old = [name for name in page if int(split_key(name)[2].partition("-")[0]) < int(number)]
    batch.rows(CONVERSIONS).update(dict.fromkeys(old))
    removed = sum(len(page[name][0]) for name in old)
    _note_page(batch, key, clear, "conversions", removed, max(page, default=""))


def _page_of_conversions(batch: Batch) -> int:
    """In rows of `conversions`, each of which holds many."""
    return batch.page_rows // 50 + 1


def _expire_conversions(batch: Batch) -> None:
    """A conversion stays while a day that it may count on is kept, and at least as long as any result."""
    settings, table = batch.settings, batch.rows(CONVERSIONS)
    kept_ms = int((settings.keep_days + settings.history_days) * DAY_MS)
    # This time is known to agree with Kafka's.
    before_ms = batch.shard.caught_up_ms[CLOCK] - kept_ms
    for day in stored_days(batch, CONVERSIONS):
        batch.wake_at(batch.now_ms + _EXPIRY_CHECK_MS)
        if start_of(next_day(day), settings.zone) > before_ms:
            return
        if any(_state_of_clicks(batch, each) in ("open", "closed") for each in reach(day, settings, -1)):
            continue
        old = table.scan(day, before=join_key(day, f"{before_ms:013}"))
        if keys := [key for key, _ in islice(old, _page_of_conversions(batch))]:
            table.update(dict.fromkeys(keys))
            batch.wake_at(batch.now_ms)
            return


def reach(day: str, settings: Settings, direction: int) -> list[str]:
    """The days on which a click of this day may convert. With -1, those whose clicks may convert on it."""
    # One more day allows for a clock that is put forward, which makes a day shorter.
    steps = range(ceil(settings.conversion_days) + 2)
    return [(date.fromisoformat(day) + timedelta(days=direction * step)).isoformat() for step in steps]


def event_stages(settings: Settings) -> tuple[Stage, ...]:
    """They belong right after `route`. Raises UserError if records in a shared topic cannot be told apart."""
    _require_conditions(settings)
    first, second = impressions, conversions
    if topic := settings.impression_topic:
        first = first.reading(Source(topic, IMPRESSION, admits=_takes_impressions))
    if topic := settings.conversion_topic:
        second = second.reading(Source(topic, CONVERSION, admits=admit_any))
    return first, second, count_impressions


def _require_conditions(settings: Settings) -> None:
    """Without them a click would also count as an impression, or as its own conversion."""
    topics = {each: getattr(settings, f"{each.prefix}_topic") for each in (CLICK, IMPRESSION, CONVERSION)}
    for schema, topic in topics.items():
        sharing = [each.name for each, other in topics.items() if topic and other == topic]
        if len(sharing) > 1 and not getattr(settings, f"{schema.prefix}_where"):
            raise UserError(
                f"{' and '.join(sharing)} share the topic {topic}; say which records are {schema.name} with "
                f"{schema.variable('where')}, such as event={schema.event}"
            )
