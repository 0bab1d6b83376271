"""Brings what earlier releases stored up to today's format. No other module knows an earlier one.

Format 1 kept a user's clicks on an ad as sums by minute. Format 2 kept each click, with its marks, in rows of
`user_ads`, and rows for each rule's windows. Format 3 keeps blocks of columns.
"""

from __future__ import annotations

from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from adflow.engine.access.forget import FORGOTTEN_IDS
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel, Message
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import DAY_STATES, admit, day_states, open_days, read_day_states
from adflow.engine.frames import concat, unpack
from adflow.engine.job import Stage
from adflow.engine.state.migrations import Step
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.jobs.clicks import channels, screen, tables
from adflow.jobs.clicks.ads import NO_ADS, Ads
from adflow.jobs.clicks.bills import Tally, add_to_ads, add_to_publishers
from adflow.jobs.clicks.blacklist import index_command
from adflow.jobs.clicks.changes import count_clicks, send_changes
from adflow.jobs.clicks.click import MINUTE_ONLY, UNKNOWN, Fields
from adflow.jobs.clicks.count import add_to_places, tallies_of, tally_columns
from adflow.jobs.clicks.history import LAST_WRITTEN, TO_TAKE_OVER, blanked, put_blocks
from adflow.jobs.clicks.pricing import ads_of
from adflow.jobs.clicks.rekeyed import count_messages, send_rekeyed
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.versions import STANDINGS
from adflow.jobs.clicks.store import USER_ADS
from adflow.jobs.clicks.tables import DAY_HOURS, JUDGED_BY, PUBLIC_TOPIC, UNKNOWN_HOUR
from adflow.jobs.clicks.top import Areas
from adflow.jobs.clicks.verdict import ALLOWED, BANNED, CLEAR, FIRST_DAY, BanState
from adflow.lazy import np, pl

Page = list[tuple[str, Any]]


def _former(name: str, code: str) -> Table:
    return Table(name, code, (), "", sharded_by=Spread.LOCAL)


_DEFERRED_SUMS, _KEPT_CLICKS = _former("deferred", ";"), _former("kept_clicks", "!")
# All that these held is made again from the blocks.
_DROPPED = [*map(_former, ("click_ids", "windows", "released", "tops"), "IKMX")]
# Format 2 moved so many of a pair's clicks to a further row, whose key ends in the number of the last.
_PAGE_CLICKS = 16
# A row of `judged_by`: the shards that `judge` has yet to hear from, before it may close a day.
_AWAITED = "awaited shards"

_MIGRATED: Channel[bool] = Channel("judge", "migrated")
# To shard 0, the keys of a shard's rows of `kept_clicks`, and last the time at which it was migrated.
_KEPT_MINUTES: Channel[str] = Channel("mark", "kept_minutes")
_KEPT_BEFORE: Channel[int] = Channel("mark", "kept_before")
# From `services.py`: a partition of the public topic with some of its clicks in base64; then the end.
EARLIER_CLICKS: Channel[tuple[int, str]] = Channel("mark", "earlier_clicks")
TAKEN_OVER: Channel[bool] = Channel("mark", "taken_over")
_PUBLISHER_COSTS: Channel[Tally] = Channel("count", "publisher_costs")
_CLICK_ROWS: Channel[Any] = Channel("screen", "clicks")
_OLD_COPIES: Channel[Any] = Channel("judge", "sightings")
_MARKS: Channel[Any] = Channel("mark", "marks")
_TO_COUNT: dict[str, Channel[Any]] = {
    kind: Channel("count", kind)
    for kind in ("gross", "invalid", "gross_by_city", "invalid_by_city", "tallies", "marked")
}


# From format 1 to format 2.


def _list_each_click(batch: Batch, page: Page) -> None:
    """A row was [clicks, counted as valid, [[minute, province, city, clicks]]], with pages of 128 clicks."""
    # A longer row is one that this step has written.
    for key, (clicks, is_valid, sums) in ((key, row) for key, row in page if len(row) == 3):
        day, user, ad, *last = split_key(key)
        entries = [
            (m * MINUTE_MS, province, city, False, None) for m, province, city, n in sums for _ in range(n)
        ]
        tables.count_read_by(batch.shard, day, "format 1", len(entries))
        is_allowed = BanState(**batch.rows(tables.USERS).get(user, {})).allowed
        standing = BANNED if not is_valid else ALLOWED if is_allowed else CLEAR
        for time_ms, *_ in () if is_valid else entries:
            quarter = join_key(day, BLACKLIST, tables.quarter_key(time_ms))
            tables.add_to_sums(batch, tables.RULE_CLICKS, {quarter: (1, 1)})
        number = (int(last[0]) if last else clicks) - len(entries)
        while len(entries) >= _PAGE_CLICKS:
            number += _PAGE_CLICKS
            page_key = join_key(day, user, ad, f"{number:012}")
            batch.rows(USER_ADS).put(page_key, [None, standing, entries[:_PAGE_CLICKS], 0])
            del entries[:_PAGE_CLICKS]
        if not last:
            batch.rows(USER_ADS).put(key, [clicks, standing, entries, 0])


def _tally_ads(batch: Batch, page: Page) -> None:
    for key, (gross, invalid) in page:
        day, _, ad = split_key(key)
        _add_tallies(batch, NO_ADS, day, _tallies_of_format_1(ad, gross, invalid))


def _tallies_of_format_1(ad: str, gross: int, invalid: int) -> list[Tally]:
    """Format 1 knew no publisher and no cost, and one reason."""
    return [(ad, UNKNOWN, "", gross - invalid, 0, 0), (ad, UNKNOWN, BLACKLIST, invalid, 0, 0)]


def _add_tallies(batch: Batch, ads: Ads, day: str, tallies: list[Tally]) -> None:
    """Neither earlier format summed costs by publisher."""
    add_to_ads(batch, ads, day, tallies)
    add_to_publishers(batch, day, [(*tally[:4], 0, 0) for tally in tallies])


def _index_commands(batch: Batch, page: Page) -> None:
    for key, command in page:
        index_command(batch.shard, key, command)


# From format 2 to format 3.


def _make_blocks(is_older: bool, batch: Batch, page: Page) -> None:
    """A row was [clicks, standing, [[time, province, city, further fields, marks]], version].

    A pair's older clicks were in rows that had None for their clicks. Those go first, to keep the order.
    """
    batch = replace(batch, stage="screen")
    by_day: defaultdict[str, Page] = defaultdict(list)
    for key, row in page:
        if (row[0] is None) == is_older:
            by_day[split_key(key)[0]].append((key, row))
            batch.rows(USER_ADS).delete(key)
    for name, rows in by_day.items():
        day, clicks, versions, bits = screen.day_named(batch, name), [], [], []
        for key, (_, standing, entries, version) in rows:
            bit_of = day.clicks.versions[version].bits
            for time_ms, province, city, further, marks in entries:
                clicks.append((time_ms, province, city, *split_key(key)[1:3], further))
                versions.append(version)
                bits.append(STANDINGS[standing] | sum({bit_of[number] for number in marks or ()}))
        if clicks:
            convert = _take_in_again if day_states(batch).get(name) == "open" else _keep_as_counted
            convert(batch, day, _as_frame(clicks), np.array(versions), np.array(bits))
        screen.finish_days(batch)


def _as_frame(rows: Sequence[Sequence[Any]]) -> pl.DataFrame:
    """A row is the five fields, and perhaps the further ones, or False in their place if format 1 had it."""
    further = [{MINUTE_ONLY: "yes"} if row[5:] == (False,) else dict(*filter(None, row[5:])) for row in rows]
    names = ("time", "province", "city", "user", "ad")
    columns = [pl.Series(name, [row[at] for row in rows]) for at, name in enumerate(names)]
    columns += [pl.Series(name, [f.get(name) for f in further], pl.String) for name in set().union(*further)]
    return pl.DataFrame(columns)


def _take_in_again(batch: Batch, day: screen.Day, clicks: pl.DataFrame, versions: Any, bits: Any) -> None:
    """An open day's clicks are counted and judged as new ones, and taken off as they were counted."""
    screen.take_clicks(batch, day.name, clicks)
    day.progress.stored = day.progress.recounted = day.progress.clicks
    screen.finish_days(batch)
    markings = day.clicks.versions.markings(versions, bits)
    taken_off = count_clicks(batch, day.name, clicks, *markings, -1)
    send_changes(batch, day.name, [taken_off])
    # The publishers never had these costs, so they get back what `count` takes off.
    if "cost" in taken_off:
        tallies = tallies_of(tally_columns(taken_off))
        costs = [(*tally[:3], 0, -tally[4], -tally[5]) for tally in tallies if tally[4]]
        batch.scatter(_PUBLISHER_COSTS, costs, 0, day.name)


def _keep_as_counted(batch: Batch, day: screen.Day, clicks: pl.DataFrame, versions: Any, bits: Any) -> None:
    """A day that has begun to close keeps its verdicts. Only `judge` may still owe it some marks."""
    first, version = day.clicks.rows, int(versions[0])
    day.clicks.append_marked(clicks, version, bits)
    day.progress.clicks, day.progress.version = day.clicks.rows, version
    if not batch.rows(DAY_STATES).get(join_key("mark", day.name)):
        fields = Fields(clicks.with_columns(n=np.arange(first, day.clicks.rows)))
        for active in screen.rules_for(batch, day.name):
            if active.rule.is_rekeyed and int(active.key) in day.clicks.versions[version].bits:
                send_rekeyed(batch, day.name, active, version, fields, is_backfill=False)


def _rewrite(table: Table, change: Callable[[Any], Any]) -> Step:
    return Step(
        3, table, lambda batch, page: batch.rows(table).update({key: change(row) for key, row in page})
    )


def _doubt_offences(table: Table) -> Step:
    """Rules and resends mean something else by now, so an open day's offence must be found again."""

    def convert(batch: Batch, page: Page) -> None:
        days = set(open_days(replace(batch, stage="screen")))
        batch.rows(table).update(
            {key: row | {"stale": True} for key, row in page if split_key(key)[1] in days}
        )

    return Step(3, table, convert)


def _with_reasons(evidence: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no other cause for an invalid click than a ban."""
    reasons = dict(evidence.get("reasons", {}))
    if unexplained := evidence["invalid"] - sum(reasons.values()):
        reasons[BLACKLIST] = reasons.get(BLACKLIST, 0) + unexplained
    return {"standing": BANNED if evidence["invalid"] else CLEAR, **evidence, "reasons": reasons}


def _with_source(command: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored no source, but its commands from MySQL can be told by their id."""
    is_inserted = command["id"].startswith("black_list ") and command.get("day") == FIRST_DAY
    return {"source": "mysql", **command} if is_inserted else command


def _note_lacking_hours(batch: Batch, page: Page) -> None:
    """Format 1 kept no hour of an invalid click."""
    for day in {split_key(key)[1] for key, _ in page if key.startswith("count\t")}:
        if not any(batch.rows(DAY_HOURS).scan(day)) and any(batch.rows(tables.TREND).scan(day)):
            batch.rows(DAY_HOURS).put(join_key(day, UNKNOWN_HOUR), [1, 0])


def _complete_day_states(batch: Batch, page: Page) -> None:
    """Format 1 had no `mark`, by whose state a query knows that a day's clicks are no longer open."""
    states = batch.rows(DAY_STATES)
    for key, state in page:
        stage, day = split_key(key)
        if stage == "screen" and state != "open" and not states.get(join_key("mark", day)):
            states.put(join_key("mark", day), state)
        # Both earlier formats deleted an expired day's sums.
        if stage == "count" and state == "expired":
            batch.rows(tables.UNBILLED_DAYS).put(day, 1)


def _start_judging(batch: Batch, page: Page) -> None:
    for key, row in page:
        if key == "screen":
            batch.rows(JUDGED_BY).put(key, {"threshold": row["threshold"], "version": None, "step": "clicks"})
        elif key == "rules" or key.startswith("format 1\t"):
            batch.rows(JUDGED_BY).delete(key)
    if not page:
        # `judge`'s command to close a day may lie in Kafka ahead of the clicks that were rekeyed again.
        batch.broadcast(_MIGRATED, [True])
        if any(batch.rows(tables.RULE_VERSIONS).scan()):
            batch.rows(JUDGED_BY).put(_AWAITED, batch.settings.partitions)


def _report_kept_days(batch: Batch, page: Page) -> None:
    """A row said how many of a day's clicks went to the public topic in a minute of the clock."""
    batch.send(_KEPT_MINUTES, 0, [key for key, _ in page])
    batch.rows(_KEPT_CLICKS).update({key: None for key, _ in page})
    if page:
        batch.rows(PUBLIC_TOPIC).put(LAST_WRITTEN, batch.now_ms)
        return
    batch.send(_KEPT_BEFORE, 0, [batch.now_ms])
    if batch.shard.index == 0:
        plan = {"shards": batch.settings.partitions, "before_ms": batch.now_ms, "days": {}, "offsets": {}}
        batch.rows(PUBLIC_TOPIC).put(TO_TAKE_OVER, plan)


STEPS = [
    Step(2, USER_ADS, _list_each_click, weight=4),
    Step(2, tables.PROVINCE_ADS, _tally_ads),
    Step(2, tables.COMMANDS, _index_commands),
    *(_rewrite(table, lambda row: None) for table in (*_DROPPED, tables.WATCHED, tables.RULE_MESSAGES)),
    # `count` takes these in itself, since it has the areas.
    Step(3, _DEFERRED_SUMS, lambda batch, page: None),
    _rewrite(tables.RETRACTIONS, lambda position: ""),
    _rewrite(tables.EVIDENCE, _with_reasons),
    _rewrite(tables.COMMANDS, _with_source),
    *map(_doubt_offences, (tables.OFFENCES, tables.RULE_OFFENCES)),
    Step(3, DAY_STATES, _note_lacking_hours),
    Step(3, USER_ADS, partial(_make_blocks, True)),
    Step(3, USER_ADS, partial(_make_blocks, False)),
    Step(3, JUDGED_BY, _start_judging),
    Step(3, DAY_STATES, _complete_day_states),
    Step(3, _KEPT_CLICKS, _report_kept_days),
]


# Messages that were still unread.


def with_earlier_messages(stages: Sequence[Stage], areas: Areas) -> tuple[Stage, ...]:
    """The stages, able to read what an earlier release has sent them."""
    readers: dict[str, tuple[Callable[..., None], list[Channel[Any]]]] = {
        "screen": (_screen, [_CLICK_ROWS]),
        "judge": (_judge, [_OLD_COPIES, _MIGRATED]),
        "mark": (_mark, [_MARKS, _KEPT_MINUTES, _KEPT_BEFORE, EARLIER_CLICKS, TAKEN_OVER]),
        "count": (partial(_count, areas), [*_TO_COUNT.values(), _PUBLISHER_COSTS]),
    }
    changed = {stage.name: stage for stage in stages}
    for name, (read, earlier) in readers.items():
        stage = changed[name]
        changed[name] = replace(
            stage, function=partial(read, stage.function), channels=(*stage.channels, *earlier)
        )
    changed["judge"] = replace(changed["judge"], settled=partial(_has_heard_all, changed["judge"].settled))
    return tuple(changed.values())


def _screen(run: Callable[[Batch], None], batch: Batch) -> None:
    for at, (kind, day, items, _) in enumerate(batch.messages):
        if kind == _CLICK_ROWS.kind:
            batch.messages[at] = Message(channels.CLICKS.kind, day, [None], _as_frame(items))
    run(batch)


def _judge(run: Callable[[Batch], None], batch: Batch) -> None:
    """Format 2's copies of clicks are dropped, since each has been sent again. A closed day needs none."""
    if (heard := batch.received(_MIGRATED).get("")) and (awaited := batch.rows(JUDGED_BY).get(_AWAITED)):
        batch.rows(JUDGED_BY).put(_AWAITED, awaited - len(heard) or None)
    for message in batch.messages:
        if message.frame is not None and message.day in day_states(batch):
            count_messages(batch, 0, message.size, is_backfill=False)
    batch.messages = [m for m in batch.messages if m.frame is None or m.day not in day_states(batch)]
    run(batch)


def _has_heard_all(has_judged: Any, batch: Batch, day: str) -> bool:
    return not batch.rows(JUDGED_BY).get(_AWAITED) and has_judged(batch, day)


def _mark(run: Callable[[Batch], None], batch: Batch) -> None:
    """A mark named a user, an ad and the click's place among theirs. An open day will be marked anew."""
    for name, items in batch.received(_MARKS).items():
        day = screen.day_named(batch, name)
        for [number], _, references in items if read_day_states(batch, "screen")[name] != "open" else ():
            clicks = concat(
                list(day.clicks.of_users({split_key(each)[0] for each in references}, ["user", "ad"]))
            )
            reference = pl.concat_str(
                "user", "ad", pl.int_range(1, pl.len() + 1).over("user", "ad"), separator="\t"
            )
            if bit := day.clicks.versions[day.progress.version].bits.get(number):
                day.changes.mark(clicks.filter(reference.is_in(references))["n"].to_numpy(), bit)
    if batch.messages and (plan := batch.rows(PUBLIC_TOPIC).get(TO_TAKE_OVER)):
        _take_over(batch, plan)
    run(batch)


def _take_over(batch: Batch, plan: dict[str, Any]) -> None:
    """On shard 0: learn which days the public topic has, and then keep their clicks as they come."""
    for day, minute in map(split_key, batch.received(_KEPT_MINUTES).get("", ())):
        times = [*plan["days"].get(day, ()), int(minute) * MINUTE_MS]
        plan["days"][day] = [min(times), max(times)]
    for time_ms in batch.received(_KEPT_BEFORE).get("", ()):
        plan |= {"shards": plan["shards"] - 1, "before_ms": min(time_ms, plan["before_ms"])}
    frames = []
    for partition, packed in batch.received(EARLIER_CLICKS).get("", ()):
        frame = unpack(b64decode(packed))
        position = plan["offsets"].get(str(partition), 0)
        frames.append(frame.filter(pl.col("offset") >= position))
        plan["offsets"][str(partition)] = max(position, frame["offset"][-1] + 1)
    if frames:
        clicks = blanked(concat(frames), [user for user, _ in batch.rows(FORGOTTEN_IDS).scan()])
        for (day,), of_day in clicks.group_by("day", maintain_order=True):
            if day_states(batch).get(day) != "expired":
                put_blocks(batch, day, of_day.drop("day", "offset"), user_shard=0, user_shards=1)
    is_done = batch.received(TAKEN_OVER) or not (plan["shards"] or plan["days"])
    batch.rows(PUBLIC_TOPIC).put(TO_TAKE_OVER, None if is_done else plan)


def _count(areas: Areas, run: Callable[[Batch], None], batch: Batch) -> None:
    """Sums were (the key of ad, province and city; clicks). Format 2 sent tallies beside them."""
    run(batch)
    for day, costs in batch.received(_PUBLISHER_COSTS).items():
        add_to_publishers(batch, day, costs)
    found = [(each.kind, each.day, each.items) for each in batch.messages if each.kind in _TO_COUNT]
    if not batch.remember("deferred sums are in", list[bool]):
        batch.remember("deferred sums are in", list[bool]).append(True)
        for key, (is_invalid, items) in list(batch.rows(_DEFERRED_SUMS).scan()):
            found.append(("invalid_by_city" if is_invalid else "gross_by_city", split_key(key)[0], items))
            batch.rows(_DEFERRED_SUMS).delete(key)
    for kind, day, items in found:
        if kind == "tallies":
            tallies: list[Any] = [(*tally, int(cost)) for *tally, cost in items]
            _add_tallies(batch, ads_of(batch), day, tallies)
        elif kind != "marked":
            admit(batch, day)
            rows: list[Any] = [
                (*split_key(key), *((n, 0) if kind.startswith("gross") else (0, n))) for key, n in items
            ]
            sums = pl.DataFrame(rows, ["ad", "province", "city", "clicks", "invalid"], orient="row")
            add_to_places(batch, areas, day, sums)
            for ad, _, _, gross, invalid in rows if kind in ("gross", "invalid") else ():
                _add_tallies(batch, ads_of(batch), day, _tallies_of_format_1(ad, gross, invalid))
