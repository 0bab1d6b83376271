"""The ledger of all clicks, the days that have clicks, and each day's top ads."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta
from itertools import islice
from typing import Annotated, Any, Literal

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    day_filter,
    filter_option,
    form_options,
    print_footer,
    print_listing,
    print_rows,
)
from adflow.cli.render import print_json, show
from adflow.cli.rows import ledger_rows, top_rows
from adflow.engine.days.dates import day_of, next_day
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.builtin import closed_through, day_deadlines, expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Days, Id, Limit, about
from adflow.engine.rejects import DAY_INTAKE, INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.times import EARLIEST_MS
from adflow.jobs.clicks import clearing, tables
from adflow.jobs.clicks.api.filters import ClickFilter, ad_ids
from adflow.jobs.clicks.api.shared import (
    AreaFilter,
    FirstDay,
    LastDay,
    ProvinceFilter,
    local_query,
    tally,
    wanted_days,
)
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.changes import moved
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.pricing import is_priced
from adflow.jobs.clicks.rules.rulebook import versions_on_the_way
from adflow.jobs.clicks.screen import progress_of
from adflow.jobs.clicks.sightings import FOR_ALL
from adflow.jobs.clicks.top import areas_of
from adflow.registry import OWN_INPUTS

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


@click.command("ledger")
@connect
@form_options
def ledger_command(client: Client, form: Form) -> None:
    """Show that read = valid + invalid + rejected + skipped + duplicate + removed + in flight."""
    answer = client.get("/api/ledger")
    if form == "json":
        print_json(answer)
    else:
        print_rows(form, ledger_rows(answer["ledger"]), list(answer["ledger"]))
        if form == "table" and (
            inputs := [{"input": name} | answer[name] for name in OWN_INPUTS if name in answer]
        ):
            show()
            print_rows(form, inputs, list(inputs[0]))
            if "conversions" in answer:
                show("`adflow conversions` shows how many of the conversions have no click.")
        print_footer(form, answer)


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
def can_clear_part(view: View, day: str) -> bool:
    return clearing.can_clear(view, day)


@local_query
def clear_part(view: View, day: str, id_: str) -> dict[str, Any] | None:
    """None until the shard has cut its input. The amounts are millionths, as text."""
    if (key := clearing.key_of(view, day, id_)) is None:
        return None
    # This is read first, so that a clear is never called settled beside figures from before that.
    is_done = view.rows(tables.CLEARS).get(key)["step"] is None
    figures = {"removed": clearing.removed_by(view, key), **moved(view, clearing.name_of(key))}
    return {"settled": is_done, "figures": {name: str(value) for name, value in figures.items()}}


async def require_clearable(cluster: Cluster, day: str, id_: str = "") -> None:
    """A request that has been taken already may be repeated, even once its day is final."""
    if not await cluster.ask(0, can_clear_part, day) and await cluster.ask(0, clear_part, day, id_) is None:
        raise UserError(
            f"day: {day} is final or closing, so it cannot be cleared; see `adflow adjust credit`"
        )


async def clear_outcome(cluster: Cluster, day: str, id_: str) -> Answer | None:
    """What a clear has done so far. Once this is not None, no record that is sent will be removed."""
    await require_clearable(cluster, day, id_)
    sums, settled = Counter[str](), True
    for part in await cluster.gather(clear_part, day, id_):
        if part is None:
            return None
        sums.update({name: int(value) for name, value in part["figures"].items()})
        settled &= part["settled"]
    figures = {name: as_money(value) if name.endswith("amount") else value for name, value in sums.items()}
    return {"day": day, "id": id_, **figures, "settled": settled}


@local_query
def day_totals_part(view: View) -> dict[str, Any]:
    # An expired day's rows are deleted a page at a time, so those that are left must not be shown.
    expired = [day for day, state in read_day_states(view, "count").items() if state == "expired"]
    return {"totals": dict(view.rows(tables.DAY_TOTALS).scan()), "expired": expired}


async def days(cluster: Cluster, *, day: Days = (), from_: FirstDay = None, to: LastDay = None) -> Answer:
    """The oldest day comes first."""
    is_wanted = wanted_days(day, from_, to)
    parts = await cluster.gather(day_totals_part)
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


async def read_range(cluster: Cluster, day: Days, from_: str | None, to: str | None) -> tuple[Answer, Answer]:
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


async def top_ads(
    cluster: Cluster,
    *,
    day: Days = (),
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


@click.command("top-ads")
@connect
@day_filter
@filter_option("--area", "Only this area.")
@filter_option("--province", "Only this province.")
@filter_option("--ad", "Only the rankings that hold this ad.")
@click.option("--by", type=click.Choice(["area", "province"]), help="[default: area, unless --province]")
@form_options
def top_ads_command(client: Client, form: Form, **query: Any) -> None:
    """Show each day's top ads by area or province."""
    regions = ["area", "province"] if query["province"] or query["by"] == "province" else ["area"]
    columns = ["day", *regions, "position", "ad", "clicks", "final"]
    pages = client.pages("/api/top-ads", **query)
    print_footer(form, print_listing(form, pages, "top", columns, flatten=top_rows, empty="No ad ranks."))
