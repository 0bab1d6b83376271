"""The ledger of all clicks, the days that have clicks, and each day's top ads."""

from collections import Counter
from collections.abc import Collection, Iterator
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
from adflow.cli.render import print_json
from adflow.cli.rows import ledger_rows, top_rows
from adflow.engine.days.dates import day_of, next_day
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.calendar import closed_through, day_deadlines, expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Days, Id, Limit, about
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.times import EARLIEST_MS
from adflow.jobs.clicks.api.shared import (
    NO_FILTERS,
    AreaFilter,
    Filters,
    FirstDay,
    LastDay,
    ProvinceFilter,
    area_option,
    local_query,
    province_option,
    tally,
    wanted_provinces,
)
from adflow.jobs.clicks.bills import is_priced
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.rules.rulebook import read_book
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.screen import progress_of
from adflow.jobs.clicks.sightings import FOR_ALL
from adflow.jobs.clicks.tables import DAY_TOTALS, JUDGED_BY, LEDGER, RETRACTIONS, RULE_MESSAGES, TOP_ADS
from adflow.jobs.clicks.top import areas_of

_UNCOUNTED = ("rejected", "skipped", "duplicate")


@local_query
def ledger_part(view: View) -> dict[str, int]:
    part: dict[str, int] = {}
    for stage, (gross, invalid) in view.rows(LEDGER).scan():
        part |= {f"{stage}_gross": gross, f"{stage}_invalid": invalid}
    sent, done = view.rows(RULE_MESSAGES).get(FOR_ALL, (0, 0))
    part["rule_messages"] = sent - done
    intake, book = view.rows(INTAKE).get("route", {}), read_book(view)
    unfinished = [
        sum(1 for _ in view.rows(RETRACTIONS).scan()),
        sum(progress.waiting for progress in progress_of(view.shard)),
        bool(view.rows(JUDGED_BY).get("count", {}).get("days")),
        len(book["queue"]),
        not is_judged(view),
        not is_priced(view),
    ]
    # This adds up to 0 once every shard has the newest version. Only shard 0 knows which that is.
    newest = book["newest"]["version"] if book["newest"] else 0
    part["versions"] = newest * view.settings.partitions - version_in_force(view)
    return (
        part | {name: intake.get(name, 0) for name in ("read", *_UNCOUNTED)} | {"unfinished": sum(unfinished)}
    )


async def ledger(cluster: Cluster) -> dict[str, int]:
    """Where every click that was read now stands."""
    sums: Counter[str] = Counter()
    for part in await cluster.gather(ledger_part):
        sums.update(part)
    sums["unfinished"] += abs(sums["rule_messages"]) + bool(sums["versions"])
    counted = min(sums["rank_gross"], sums["trend_gross"])
    invalids = [sums[f"{stage}_invalid"] for stage in ("screen", "rank", "trend")]
    # Clicks that are being taken back or restored are in flight again. Unfinished work has not yet
    # found all its clicks, so it counts as one. That keeps in_flight above 0 until the numbers are at rest.
    settled = max(0, counted - (max(invalids) - min(invalids)) - sums["unfinished"])
    invalid = min(*invalids, settled)
    # Shards are read one after another, so a later stage may be seen ahead of the source.
    uncounted = {name: sums[name] for name in _UNCOUNTED}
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
    """Show that read = valid + invalid + rejected + skipped + duplicate + in flight."""
    answer = client.get("/api/ledger")
    if form == "json":
        print_json(answer)
    else:
        print_rows(form, ledger_rows(answer["ledger"]), list(answer["ledger"]))
        print_footer(form, answer)


@local_query
def day_totals_part(view: View) -> dict[str, Any]:
    # An expired day's rows are deleted a page at a time, so those that are left must not be shown.
    expired = [day for day, state in read_day_states(view, "count").items() if state == "expired"]
    return {"totals": dict(view.rows(DAY_TOTALS).scan()), "expired": expired}


async def days(cluster: Cluster, *, day: Days = (), from_: FirstDay = None, to: LastDay = None) -> Answer:
    """The oldest day comes first."""
    if day and (from_ or to):
        raise UserError("day: give either day, or from and to")
    if from_ and to and from_ > to:
        raise UserError(f"from: {from_} is after to, {to}")

    def is_wanted(name: str) -> bool:
        return name in day if day else (from_ or name) <= name <= (to or name)

    parts = await cluster.gather(day_totals_part)
    deadlines = await day_deadlines(cluster, "clicks")
    expired = {name for part in parts for name in part["expired"]}
    rows = []
    for name, totals in sorted(row for part in parts for row in part["totals"].items()):
        if is_wanted(name) and name not in expired:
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
    page, only = Page(limit, cursor), Filters(areas=area, provinces=province, ads=ad)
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
    view: View, days: list[str], by: str, only: Filters, after: str, limit: int
) -> list[tuple[str, dict[str, Any]]]:
    return list(islice(read_rankings(view, days, by, only, after), limit))


def read_rankings(
    view: View, days: list[str], by: str, only: Filters = NO_FILTERS, after: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """This shard's rankings beyond `after`, each with its key."""
    areas, table, wanted_ads = areas_of(view), view.rows(TOP_ADS), set(only["ads"])
    regions = (only["areas"] or None) if by == "area" else wanted_provinces(view, only)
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
@area_option
@province_option
@filter_option("--ad", "Only the rankings that hold this ad.")
@click.option("--by", type=click.Choice(["area", "province"]), help="[default: area, unless --province]")
@form_options
def top_ads_command(client: Client, form: Form, **query: Any) -> None:
    """Show each day's top ads by area or province."""
    regions = ["area", "province"] if query["province"] or query["by"] == "province" else ["area"]
    columns = ["day", *regions, "position", "ad", "clicks", "final"]
    pages = client.pages("/api/top-ads", **query)
    print_footer(form, print_listing(form, pages, "top", columns, flatten=top_rows, empty="No ad ranks."))
