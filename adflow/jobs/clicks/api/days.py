"""The ledger of all clicks, the days that have clicks, and each day's top ads."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta
from itertools import islice
from typing import Annotated, Any, Literal

from adflow.engine.days.dates import day_of, next_day
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.builtin import closed_through, day_deadlines, expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Id, Limit, about
from adflow.engine.rejects import DAY_INTAKE, INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.times import EARLIEST_MS
from adflow.jobs.clicks import clearing, tables
from adflow.jobs.clicks.api.filters import ClickFilter, ad_ids
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    AreaFilter,
    DayFilter,
    Days,
    FirstDay,
    LastDay,
    PageOfDays,
    ProvinceFilter,
    RankedAd,
    local_query,
    tally,
    wanted_days,
)
from adflow.jobs.clicks.changes import moved
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.pricing import is_priced
from adflow.jobs.clicks.rekeyed import FOR_ALL
from adflow.jobs.clicks.rules.rulebook import versions_on_the_way
from adflow.jobs.clicks.screen import progress_of
from adflow.jobs.clicks.top import areas_of
from adflow.web.route import LOOKUPS, Shape

_UNCOUNTED = ("rejected", "skipped", "duplicate", "removed")


@local_query
def ledger_part(view: View) -> dict[str, int]:
    part: dict[str, int] = {}
    for stage, (gross, invalid) in view.rows(tables.LEDGER).scan():
        part |= {f"{stage}_gross": gross, f"{stage}_invalid": invalid}
    sent, done = view.rows(tables.RULE_MESSAGES).get(FOR_ALL, (0, 0))
    part["rule_messages"] = sent - done
    intake = view.rows(INTAKE).get("route", {})
    part["clearing"] = clearing.is_clearing(view)
    unfinished = [
        sum(1 for _ in view.rows(tables.RETRACTIONS).scan()),
        sum(bool(progress.waiting) for progress in progress_of(view.shard)),
        bool(view.rows(tables.JUDGED_BY).get("count", {}).get("days")),
        not is_judged(view),
        not is_priced(view),
    ]
    part["versions"] = versions_on_the_way(view)
    return (
        part | {name: intake.get(name, 0) for name in ("read", *_UNCOUNTED)} | {"unfinished": sum(unfinished)}
    )


async def ledger(cluster: Cluster) -> dict[str, int]:
    """Where every click that was read now stands."""
    sums: Counter[str] = Counter()
    for part in await cluster.gather(ledger_part):
        sums.update(part)
    sums["unfinished"] += sum(bool(sums[name]) for name in ("rule_messages", "versions", "clearing"))
    counted = min(sums["rank_gross"], sums["trend_gross"])
    invalids = [sums[f"{stage}_invalid"] for stage in ("screen", "rank", "trend")]
    # Clicks that are being taken back or restored are in flight again. Unfinished work, such as judging, may
    # move any number of clicks, so it counts as one. That keeps in_flight above 0 until the numbers rest.
    settled = max(0, counted - (max(invalids) - min(invalids)) - sums["unfinished"])
    invalid = min(*invalids, settled)
    # Shards are read one after another, so a later stage may be seen ahead of the source.
    uncounted = {name: sums[name] for name in _UNCOUNTED}
    if sums["clearing"]:
        # A click counts as removed only once it has left the sums.
        others = sum(uncounted.values()) - uncounted["removed"]
        uncounted["removed"] = max(0, min(uncounted["removed"], sums["read"] - others - settled - 1))
    done = settled + sum(uncounted.values())
    read = max(sums["read"], done)
    return {
        "read": read,
        "valid": settled - invalid,
        "invalid": invalid,
        **uncounted,
        "in_flight": read - done,
    }


@local_query
def rejects_by_day_part(view: View) -> tuple[dict[str, Any], int]:
    """It also gives how many rejects are not late."""
    intake = view.rows(INTAKE).get("route", {"rejected": 0, "reasons": {}})
    by_day = {split_key(key)[1]: row for key, row in view.rows(DAY_INTAKE).scan("route")}
    return by_day, intake["rejected"] - intake["reasons"].get("late", 0)


async def rejects_by_day(cluster: Cluster) -> Answer:
    """For each day that has any, the clicks that came `late` and the rejects that are `waiting` for a replay.

    The `undated` rejects wait too, but their time cannot be read, so they may belong to any day.
    """
    sums, undated = defaultdict[str, Counter[str]](Counter), 0
    for by_day, not_late in await cluster.gather(rejects_by_day_part):
        undated += not_late
        for day, row in by_day.items():
            sums[day].update(row)
            undated -= row.get("waiting", 0) + row.get("cleared", 0)
    found = {day: {"late": row["late"], "waiting": row["waiting"]} for day, row in sorted(sums.items())}
    return {"days": {day: row for day, row in found.items() if any(row.values())}, "undated": max(0, undated)}


@local_query
def day_totals_part(view: View, named: Sequence[str]) -> dict[str, Any]:
    """Of the named days, or of all. A change token covers a named day even while it has no clicks."""
    totals = view.rows(tables.DAY_TOTALS)
    # An expired day's rows are deleted a page at a time, so those that are left must not be shown.
    expired = [day for day, state in read_day_states(view, "count").items() if state == "expired"]
    return {"totals": totals.load(named) if named else dict(totals.scan()), "expired": expired}


@ROUTES.get("/api/days", "The days that have clicks, with their totals", Days, limit=LOOKUPS)
async def days(
    cluster: Cluster, *, day: DayFilter = (), from_: FirstDay = None, to: LastDay = None
) -> Answer:
    """The oldest day comes first."""
    is_wanted = wanted_days(day, from_, to)
    parts = await cluster.gather(day_totals_part, day)
    deadlines = await day_deadlines(cluster, "clicks")
    expired = {name for part in parts for name in part["expired"]}
    rows = []
    for name, totals in sorted(row for part in parts for row in part["totals"].items()):
        if is_wanted(name) and totals["gross"] and name not in expired:
            closes_ms, expires_ms = deadlines.get(name, (None, None))
            rows.append(
                {
                    "day": name,
                    **tally(totals["gross"], totals["invalid"]),
                    "final": totals["final"],
                    "closes_ms": closes_ms,
                    "expires_ms": expires_ms,
                    **({"rules_version": totals["rules"]} if "rules" in totals else {}),
                }
            )
    return {"days": rows, "expired": sorted(filter(is_wanted, expired))}


async def require_unexpired(cluster: Cluster, days_read: Collection[str]) -> None:
    """Call it after reading the days' rows. A day that expired meanwhile may have given only a part."""
    for day in await expired_days(cluster, "clicks"):
        if day in days_read:
            raise UnavailableError(f"The results of {day} expired while they were read; try again")


async def read_range(
    cluster: Cluster, day: DayFilter, from_: str | None, to: str | None
) -> tuple[Answer, Answer]:
    """The answer of `days`, and beside it the days with no clicks and whether the whole range is final.

    A day with no clicks takes a late one until an operator closes it.
    """
    # Finality is read before the numbers, so that a day cannot change and then close between the two.
    closed = await closed_through(cluster, "clicks")
    covered = await days(cluster, day=day, from_=from_, to=to)
    known = sorted([row["day"] for row in covered["days"]] + covered["expired"])
    # adflow takes no click from before the earliest day.
    earliest, today = (day_of(ms, cluster.settings.zone) for ms in (EARLIEST_MS, cluster.now_ms()))
    spans = [(each, each) for each in day] or ([(from_ or earliest, to or today)] if from_ or to else [])
    empty = [
        {"first": start, "last": end, "final": end <= closed}
        for first, last in spans
        for gap in _gaps(max(first, earliest), last, known)
        for start, end in _split_after(closed, *gap)
    ]
    # With no last day the range takes in every new day, and with only expired days it has no numbers.
    may_be_final = bool(day or to) and bool(covered["days"] or not covered["expired"])
    return covered, {
        "empty_days": empty,
        "final": may_be_final and all(row["final"] for row in covered["days"] + empty),
    }


def _gaps(first: str, last: str, known: list[str]) -> Iterator[tuple[str, str]]:
    """The first and last day of each run of days from `first` to `last` that are not known."""
    for day in known:
        if first <= day <= last:
            if first < day:
                yield first, (date.fromisoformat(day) - timedelta(days=1)).isoformat()
            first = next_day(day)
    if first <= last:
        yield first, last


def _split_after(day: str, first: str, last: str) -> list[tuple[str, str]]:
    return [(first, day), (next_day(day), last)] if first <= day < last else [(first, last)]


class Ranking(Shape):
    day: date
    area: str
    province: str | None = None
    ads: list[RankedAd]
    final: bool


class TopAds(PageOfDays):
    top: list[Ranking]


@ROUTES.get("/api/top-ads", "Each day's top ads, by area or by province", TopAds)
async def top_ads(
    cluster: Cluster,
    *,
    day: DayFilter = (),
    area: AreaFilter = (),
    province: ProvinceFilter = (),
    ad: Annotated[AnyOf[Id], about("Only the rankings that hold one of these ads.")] = (),
    by: Annotated[
        Literal["area", "province"] | None, about("By default area, unless a province is named.")
    ] = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """The rankings are ordered by day, and then by their area or province."""
    page, only = Page(limit, cursor), ClickFilter(area=area, province=province, ad=await ad_ids(cluster, ad))
    if province and by == "area":
        raise UserError("by: must be province when a province is named")
    level = by or ("province" if province else "area")
    covered = await days(cluster, day=day)
    final = {row["day"]: row["final"] for row in covered["days"]}
    parts = await cluster.gather(rankings_part, list(final), level, only, page.after, page.fetch)
    await require_unexpired(cluster, final)
    rows, next_ = page.cut(parts)
    return {"top": [row | {"final": final[row["day"]]} for _, row in rows], **covered, "next": next_}


@local_query
def rankings_part(
    view: View, days: list[str], by: str, only: ClickFilter, after: str, limit: int
) -> list[tuple[str, dict[str, Any]]]:
    return list(islice(read_rankings(view, days, by, only, after), limit))


def read_rankings(
    view: View, days: list[str], by: str, only: ClickFilter, after: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """This shard's rankings beyond `after`, each with its key."""
    areas, table, wanted_ads = areas_of(view), view.rows(tables.TOP_ADS), set(only.get("ad", ()))
    # None stands for all.
    regions: Sequence[str] | None = only.get("area") or only.get("province") or None
    if by == "province" and only.get("area"):
        regions = areas.provinces_in(only["area"], only.get("province", ()))
    for day in days:
        keys = [join_key(day, by, region) for region in regions or ()]
        for key, ads in table.scan(day, by, after=after) if regions is None else table.load(keys).items():
            if key > after and any(ad in wanted_ads or not wanted_ads for ad, _ in ads):
                _, _, region = split_key(key)
                names = (
                    {"area": region} if by == "area" else {"area": areas.area_of(region), "province": region}
                )
                yield key, {"day": day, **names, "ads": name_ranking(ads)}


def name_ranking(ads: list[Any]) -> list[dict[str, Any]]:
    return [{"ad": ad, "clicks": clicks} for ad, clicks in ads]


@local_query
def can_clear_part(view: View, day: str, input_: clearing.Input) -> bool:
    return clearing.can_clear(view, day, input_)


@local_query
def clear_part(view: View, day: str, input_: clearing.Input, id_: str) -> dict[str, Any] | None:
    """None until the shard has cut its input. The amounts are millionths, as text."""
    if (key := clearing.key_of(view, day, input_, id_)) is None:
        return None
    # This is read first, so that a clear is never called settled beside figures from before that.
    is_done = view.rows(tables.CLEARS).get(key)["step"] is None
    figures = {"removed": clearing.removed_by(view, key), **moved(view, clearing.name_of(key))}
    return {"settled": is_done, "figures": {name: str(value) for name, value in figures.items()}}
