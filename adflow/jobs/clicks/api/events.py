"""Reading impressions, and joining conversions to their clicks.

A conversion belongs to the last click with its id that is not after it, valid or not, and converts that click
if at most ADFLOW_CONVERSION_DAYS lie between them. An id that stands for many clicks names none.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any
from zlib import crc32

from adflow.engine.days.closer import CALENDAR
from adflow.engine.days.dates import DAY_MS
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import DECLARED, Table, join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks import clearing, events
from adflow.jobs.clicks.api.days import days as days_with_clicks
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.scan import scan, without_clicks
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    FirstDay,
    LastDay,
    Paged,
    local_query,
    pages,
    rows_under,
    wanted_days,
)
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.store import stored_days
from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.lazy import np, pl
from adflow.registry import OWN_INPUTS
from adflow.web.route import LOOKUPS, Shape

# One call to a shard gives about so many sums or conversions.
_PAGE_ROWS = 200_000
# Frames that are being collected are made smaller once they have so many more rows.
_COLLECTED_ROWS = 1_000_000
_LISTED_DAYS = 30

_IDENTITY = ["day", "block", "row"]
# Of clicks with the same id and time, a valid one is converted, and then the first by these fields. `forget`
# blanks the user, so that comes last.
_TIE_BREAKS = ["ad", "publisher", "province", "city", "user"]


class Ledger(Shape):
    """read = valid + invalid + rejected + skipped + duplicate + removed + in_flight"""

    read: int
    valid: int
    invalid: int
    rejected: int
    skipped: int
    duplicate: int
    removed: int
    """The records that `days clear` has removed."""
    in_flight: int


class EventLedger(Shape):
    """read = counted + rejected + skipped + removed + in_flight"""

    read: int
    counted: int
    rejected: int
    skipped: int
    removed: int
    in_flight: int


class Ledgers(Shape):
    ledger: Ledger
    """That of the clicks."""
    impressions: EventLedger | None = None
    conversions: EventLedger | None = None


@ROUTES.get("/api/ledger", "Where every record that was read now stands", Ledgers, limit=LOOKUPS)
async def ledgers(cluster: Cluster) -> Answer:
    """Impressions and conversions have a ledger while their topic is set, and once any have been read."""
    answer: Answer = {"ledger": await ledger(cluster)}
    parts = await cluster.gather(event_intake_part)
    for name in OWN_INPUTS:
        sums = {
            counter: sum(part.get(name, {}).get(counter, 0) for part in parts)
            for counter in ("read", "counted", "rejected", "skipped", "removed")
        }
        if any(name in part["clearing"] for part in parts):
            # A clear keeps in_flight above 0 until the numbers rest.
            sums["counted"] = max(0, sums["counted"] - 1)
        if sums["read"] or cluster.topology.stages[name].source:
            # Shards are read one after another, so a later stage may be seen ahead of the source.
            done = sums["counted"] + sums["rejected"] + sums["skipped"] + sums["removed"]
            read = max(sums["read"], done)
            answer[name] = sums | {"read": read, "in_flight": read - done}
    return answer


@local_query
def event_intake_part(view: View) -> dict[str, Any]:
    being_cleared = [name for name in OWN_INPUTS if clearing.is_clearing(view, name)]
    return view.rows(INTAKE).load(OWN_INPUTS) | {"clearing": being_cleared}


async def measured_days(cluster: Cluster, days: Sequence[str]) -> dict[str, int | None]:
    """Those of the days whose impressions are known. Any other closed while their topic was not set.

    Each comes with the version of the ads that it closed with, or with None while it is open.
    """
    return await cluster.ask(0, measured_days_part, days)


@local_query
def measured_days_part(view: View, days: Sequence[str]) -> dict[str, int | None]:
    marked, known = view.rows(events.IMPRESSION_DAYS).load(days), {}
    for day in days:
        step = view.rows(CALENDAR).get(join_key("clicks", day), {}).get("step", "open")
        is_read = day in marked or (view.settings.impression_topic and step != "final")
        if is_read and not step.startswith("expire"):
            known[day] = marked.get(day, {}).get("ads")
    return known


async def lack_publishers(cluster: Cluster, days: Sequence[str]) -> bool:
    """Whether the days have impressions, and none of those has a publisher."""
    found = [has_one for has_one in await cluster.gather(has_publisher_part, days) if has_one is not None]
    return bool(found) and not any(found)


@local_query
def has_publisher_part(view: View, days: Sequence[str]) -> bool | None:
    """None if there is no impression here."""
    has_one = None
    for key, hours in (row for day in days for row in view.rows(events.IMPRESSIONS).scan(day)):
        if hours and (has_one := split_key(key)[2] != UNKNOWN):
            break
    return has_one


async def read_impressions(
    cluster: Cluster,
    day: str,
    by: Sequence[str],
    ads: Collection[str] = (),
    publishers: Collection[str] = (),
) -> pl.DataFrame:
    """The `impressions` of one of the `measured_days`, by `day` and any of hour, ad and publisher.

    An hour is its first minute since the epoch. `ads` and `publishers` are filters.
    """
    types = {"day": pl.String, **{name: pl.Int64 if name == "hour" else pl.String for name in by}}
    schema = types | {"impressions": pl.Int64}
    found = pages(cluster, impressions_part, day, list(by), sorted(ads), sorted(publishers), ads=ads)
    parts = [await off_loop(pl.DataFrame, page, schema) async for page in found]
    return await off_loop(lambda: pl.concat(parts).group_by(list(types)).sum())


@local_query
def impressions_part(
    view: View, day: str, by: list[str], ads: list[str], publishers: list[str], after: str
) -> Paged:
    """A page of the day's sums, as columns."""
    table = events.IMPRESSIONS if publishers or "publisher" in by else events.AD_IMPRESSIONS
    keys: list[str] = []
    hours: list[str] = []
    counts: list[int] = []
    last = None
    for key, row in rows_under(view, table, [day], ads, after):
        if "hour" in by:
            keys += [key] * len(row)
            hours += row
            counts += row.values()
        elif row:
            keys.append(key)
            counts.append(sum(row.values()))
        if len(keys) >= _PAGE_ROWS:
            last = key
            break
    parts = pl.Series(keys, dtype=pl.String).str.split_exact("\t", 2)
    sums = parts.struct.rename_fields(["day", "ad", "publisher"]).struct.unnest()
    sums = sums.with_columns(impressions=pl.Series(counts, dtype=pl.Int64))
    if "hour" in by:
        sums = sums.with_columns(hour=pl.Series(hours, dtype=pl.String).cast(pl.Int64))
    if publishers:
        sums = sums.filter(pl.col("publisher").is_in(publishers))
    return sums.group_by("day", *by).agg(pl.sum("impressions")).to_dict(as_series=False), last


async def days_with(
    cluster: Cluster, table: Table, day: Sequence[str], from_: str | None = None, to: str | None = None
) -> list[str]:
    """The `wanted_days` that have impressions, or conversions. Some may have no click."""
    is_wanted, first, last = wanted_days(day, from_, to), min(day, default=from_), max(day, default=to)
    parts = await cluster.gather(event_days_part, table.code, first or "", last or "")
    return sorted({name for part in parts for name in part if is_wanted(name)})


@local_query
def event_days_part(view: View, code: str, first: str, last: str) -> list[str]:
    return list(stored_days(view, DECLARED[code], first, last))


@dataclass
class Converted:
    """The clicks that are converted, to lay over a scan that has the columns `COLUMNS`."""

    # A day that is cleared uses its numbers again. With the time, a new click is not taken for an old one.
    COLUMNS = (*_IDENTITY, "time")

    # By day: those columns, and the milliseconds to the click's first conversion as `converted_ms`.
    clicks: dict[str, pl.DataFrame]

    def lay_over(self, clicks: pl.DataFrame) -> pl.DataFrame:
        """One day's clicks with `converted_ms`, which is null where there is no conversion."""
        if not len(clicks) or (converted := self.clicks.get(clicks["day"][0])) is None:
            return clicks.with_columns(converted_ms=pl.lit(None, pl.Int64))
        converted = converted.filter(pl.col("block").is_between(clicks["block"].min(), clicks["block"].max()))
        return clicks.join(converted.drop("day"), on=self.COLUMNS[1:], how="left", maintain_order="left")


async def read_converted(cluster: Cluster, days: Sequence[Answer]) -> Converted | None:
    """None if conversions are off. `days` must be the very rows that the scan is given."""
    if not cluster.settings.conversion_topic:
        return None
    # A later click with the same id takes a conversion away, so the days that follow are read too.
    reached = {later for row in days for later in events.reach(row["day"], cluster.settings, 1)}
    stored = await days_with(cluster, events.CONVERSIONS, sorted(reached)) if reached else []
    if not stored:
        return Converted({})
    rivals = tuple(sorted(day for day in reached if day <= stored[-1]))
    rows = {row["day"]: row for row in [*(await days_with_clicks(cluster, day=rivals))["days"], *days]}
    lacking = await without_clicks(cluster, list(rows.values()))
    scanned = [rows[day] for day in rivals if day in rows and day not in lacking]
    matches, candidates = await _match(cluster, await _read_conversions(cluster, stored), scanned)

    def first_conversions() -> pl.DataFrame:
        waits = matches.group_by("digest", "time").agg(
            converted_ms=(pl.col("made_ms") - pl.col("time")).min()
        )
        is_asked = pl.col("day").is_in([row["day"] for row in days])
        return candidates.filter(is_asked).join(waits, on=["digest", "time"])

    converted = await _break_ties(cluster, await off_loop(first_conversions), scanned)
    by_day = converted.select(*Converted.COLUMNS, "converted_ms").partition_by("day", as_dict=True)
    return Converted({day: clicks for (day,), clicks in by_day.items()})


async def _read_conversions(cluster: Cluster, days: Sequence[str]) -> pl.DataFrame:
    """The `made_on`, `made_ms` and `digest` of each, in order of time. Copies of one are left out."""
    schema = {"made_on": pl.String, "made_ms": pl.Int64, "digest": pl.String}
    frames = [pl.DataFrame(schema=schema)]
    for day in days:
        async for times, digests in pages(cluster, conversions_part, day):
            frames.append(await off_loop(pl.DataFrame, [[day] * len(times), times, digests], schema))
    return await off_loop(lambda: pl.concat(frames).unique(["made_ms", "digest"]).sort("made_ms"))


@local_query
def conversions_part(view: View, day: str, after: str) -> Paged:
    times: list[int] = []
    digests: list[str] = []
    for key, row in view.rows(events.CONVERSIONS).scan(day, after=after):
        times += row[0]
        digests += row[1]
        if len(times) >= _PAGE_ROWS:
            return (times, digests), key
    return (times, digests), None


async def count_events(cluster: Cluster, day: str, input_: str) -> int:
    """The day's stored impressions or conversions, copies too."""
    if input_ == "conversions":
        return sum([len(times) async for times, _ in pages(cluster, conversions_part, day)])
    return int((await read_impressions(cluster, day, ()))["impressions"].sum())


async def _match(
    cluster: Cluster, conversions: pl.DataFrame, days: Sequence[Answer]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The conversions that convert a click of these days, with that click's `time`; and those clicks."""
    window_ms = round(cluster.settings.conversion_days * DAY_MS)

    def join(found: list[pl.DataFrame]) -> tuple[pl.DataFrame, pl.DataFrame]:
        clicks = pl.concat(found)
        times = clicks.select("digest", "time").sort("time")
        matches = conversions.join_asof(
            times, left_on="made_ms", right_on="time", by="digest", check_sortedness=False
        ).filter(pl.col("made_ms") - pl.col("time") <= window_ms)
        return matches, clicks.join(matches, on=["digest", "time"], how="semi")

    schema = {"day": pl.String, "block": pl.Int64, "row": pl.Int64, "time": pl.Int64, "digest": pl.String}
    found = [pl.DataFrame(schema=schema)]
    async for clicks in _named_clicks(cluster, conversions, days):
        found.append(clicks.cast(pl.Schema(schema)))
        # A broken sender may put one id on every click, so those that nothing converts are dropped early.
        if sum(map(len, found[1:])) > _COLLECTED_ROWS:
            found = [(await off_loop(join, found))[1]]
    return await off_loop(join, found)


async def _named_clicks(
    cluster: Cluster, conversions: pl.DataFrame, days: Sequence[Answer]
) -> AsyncIterator[pl.DataFrame]:
    """Every click that one of the conversions names, and a few others, each with its id's `digest`."""
    # A digest is slow to work out, and starts with the id's CRC-32, which is quick. So a table of the last
    # bits of the conversions' CRCs rules out nearly all other clicks first.
    mask = (1 << min(26, len(conversions).bit_length() + 6)) - 1
    is_named = np.zeros(mask + 1, bool)
    is_named[conversions["digest"].str.head(8).str.to_integer(base=16).to_numpy() & mask] = True

    def pick(clicks: pl.DataFrame) -> pl.DataFrame:
        ids = clicks["id"].fill_null("").cast(pl.Binary).to_list()
        named = clicks.filter(is_named[np.fromiter(map(crc32, ids), np.uint32, len(ids)) & mask])
        named = named.filter(~pl.col("id").str.contains(SHARED_ID))
        digests = pl.Series("digest", map(events.digest_of, named["id"].to_list()), pl.String)
        forgotten = clicks.select(*Converted.COLUMNS, digest="id_digest").drop_nulls("digest")
        return pl.concat([named.select(*Converted.COLUMNS, digests), forgotten])

    async for clicks in scan(cluster, days, {}, [*Converted.COLUMNS, "id", "id_digest"], as_billed=True):
        yield await off_loop(pick, clicks)


async def _break_ties(cluster: Cluster, converted: pl.DataFrame, days: Sequence[Answer]) -> pl.DataFrame:
    """Keep one of the clicks that have the same id and time, whatever the order in which they came."""
    is_tied = await off_loop(converted.select("digest", "time").is_duplicated)
    if not is_tied.any():
        return converted
    tied, found = converted.filter(is_tied), []
    days = [row for row in days if row["day"] in tied["day"]]
    async for clicks in scan(cluster, days, {}, [*_IDENTITY, "reason", *_TIE_BREAKS], as_billed=True):
        found.append(await off_loop(clicks.join, tied, _IDENTITY))
    ordered = pl.concat(found).sort(pl.col("reason") != "", *_TIE_BREAKS)
    firsts = ordered.unique(["digest", "time"], keep="first").select(converted.columns)
    return pl.concat([converted.filter(~is_tied), firsts], how="vertical_relaxed")


class ConversionDay(Shape):
    day: date
    """The day on which the conversions were made."""
    conversions: int
    """Those with the same time and click count as one."""
    with_click: int
    no_click: int | None
    """Those that convert no click, or null if their clicks may be gone."""


class Conversions(Shape):
    conversions: list[ConversionDay]


@ROUTES.get("/api/conversions", "Each day's conversions, and those with no click", Conversions)
async def conversions(
    cluster: Cluster, *, day: DayFilter = (), from_: FirstDay = None, to: LastDay = None
) -> Answer:
    """By the day on which they were made, oldest first. By default the last 30 days that have any."""
    if not cluster.settings.conversion_topic:
        raise UserError("conversions are off; set ADFLOW_CONVERSION_TOPIC on the workers")
    names = await days_with(cluster, events.CONVERSIONS, day, from_, to)
    names = names if day or from_ else names[-_LISTED_DAYS:]
    reached = {name: set(events.reach(name, cluster.settings, -1)) for name in names}
    covered = await days_with_clicks(cluster, day=tuple(sorted(set().union(*reached.values()))))
    rows = covered["days"] if names else []
    gone = {*covered["expired"], *await without_clicks(cluster, rows)}
    made = await _read_conversions(cluster, names)
    matches, _ = await _match(cluster, made, [row for row in rows if row["day"] not in gone])
    totals, matched = (dict(each["made_on"].value_counts().rows()) for each in (made, matches))
    listed = []
    for name, total in sorted(totals.items()):
        with_click = matched.get(name, 0)
        # The rest may belong to clicks that are no longer kept.
        no_click = None if with_click < total and gone & reached[name] else total - with_click
        listed.append({"day": name, "conversions": total, "with_click": with_click, "no_click": no_click})
    return {"conversions": listed}
