"""Credit, reprice, undo, and the list of them. `adjust_plan.py` works out what each would change."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Unpack, cast
from uuid import uuid4

from pydantic import Field

from adflow.engine.days.dates import day_of, name_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import Answer, AnyOf, Cursor, Id, Limit, NotFoundError, about
from adflow.errors import ConflictError, UserError
from adflow.jobs.clicks.adjustments import PARTS, REQUESTS, Corrections, Kind, number_key
from adflow.jobs.clicks.adjustments import Adjustment as StoredAdjustment
from adflow.jobs.clicks.ads import Ads
from adflow.jobs.clicks.api.adjust_plan import Plan
from adflow.jobs.clicks.api.ads import ads_in_force, file_notes
from adflow.jobs.clicks.api.apply import Lists, read_request
from adflow.jobs.clicks.api.bill import unbilled_days
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.filters import ClickFilter, CreditFilter, checked
from adflow.jobs.clicks.api.scan import without_clicks
from adflow.jobs.clicks.api.shared import ROUTES, AdFilter, FirstDay, LastDay, Month, name_some, whole_range
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.lazy import pl
from adflow.web.changes import CommandId, LiveCluster, Reason, submit
from adflow.web.route import ConcurrencyLimit, Shape

_WAIT_S = 120
# These can name a person, so an adjustment keeps only how many were given.
_PERSONAL = ("user", "ip", "agent", "id")
# Of two at once, one would have to be worked out again.
_ADJUSTMENTS = ConcurrencyLimit("adjustments", running=1, waiting=16, scans=True)

DryRun = Annotated[bool, about("Only say what would change. It needs no reason.")]
Expect = Annotated[
    str | None, about("The `digest` of a dry run. If the change is no longer that, it is refused.")
]


class AdjustedAdvertiser(Shape):
    advertiser: str
    clicks: int
    """A click that a reprice gives to another advertiser counts for both."""
    amount: Decimal


class Adjustment(Shape):
    number: int | None
    """Null if it was not made."""
    kind: Kind
    time_ms: int
    actor: str | None
    reason: str
    from_: date = Field(alias="from")
    to: date
    days: list[date]
    """The days of the range that it changed."""
    scope: str
    """What it was to cover. Users, addresses, agents and ids are only counted."""
    undoes: int | None
    undone_by: int | None
    clicks: int
    amount: Decimal
    """The change in net that it made."""
    advertisers: list[AdjustedAdvertiser]


class Adjusted(Shape):
    adjustment: Adjustment
    made: bool
    """False for a dry run, and when there is nothing to change."""
    digest: str | None
    """Pass that of a dry run as `expect`."""
    warnings: list[str]
    summary: list[str]


@dataclass(frozen=True)
class _Request:
    kind: Kind
    first_day: str
    last_day: str
    scope: str
    id: str
    reason: str | None
    dry_run: bool
    expect: str | None
    undone: StoredAdjustment | None = None

    def __post_init__(self) -> None:
        if not (self.reason or self.dry_run):
            raise UserError("reason: required")


@ROUTES.post(
    "/api/adjustments/credit",
    "Credit valid clicks of final days",
    Adjusted,
    limit=_ADJUSTMENTS,
    max_body_bytes=MAX_REQUEST_BYTES,
)
async def credit(
    cluster: LiveCluster,
    *,
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    rules: Annotated[str | None, about("A rules file. Only the clicks that it marks, not in shadow.")] = None,
    lists: Lists = None,
    click_id: Annotated[AnyOf[Id], about("Only the clicks with these ids.")] = (),
    reason: Reason | None = None,
    dry_run: DryRun = False,
    expect: Expect = None,
    id_: CommandId = None,
    **filters: Unpack[CreditFilter],
) -> Answer:
    """With both filters and rules, a click must pass the filters and be marked."""
    first, last = whole_range(month, from_, to)
    given = cast(ClickFilter, {**filters, "id": click_id})
    scope, enforced, warnings = list(_in_words(given)), None, list[str]()
    if rules is not None:
        file, warnings = await read_request(cluster, rules, lists)
        if not (enforced := [rule for rule in file.rules if rule.mode == "enforce"]):
            raise UserError("rules: the file has no enforced rule, so it would credit no click")
        scope.append(f"marked by {name_some([rule.name for rule in enforced])}")
    words = "; ".join(scope) or "every valid click"

    async def work_out(plan: Plan) -> Sequence[str]:
        only = await checked(cluster, given)
        for day in await _days_with_clicks(cluster, await _final_days(cluster, first, last)):
            await plan.credit(day, only, enforced)
        return warnings

    request = _Request("credit", first, last, words, id_ or uuid4().hex, reason, dry_run, expect)
    return await _carry_out(cluster, request, work_out)


@ROUTES.post("/api/adjustments/reprice", "Price final days by the ads in force", Adjusted, limit=_ADJUSTMENTS)
async def reprice(
    cluster: LiveCluster,
    *,
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    ad: AdFilter = (),
    advertiser: Annotated[AnyOf[Id], about("Only the ads that have these advertisers, or get them.")] = (),
    reason: Reason | None = None,
    dry_run: DryRun = False,
    expect: Expect = None,
    id_: CommandId = None,
) -> Answer:
    first, last = whole_range(month, from_, to)
    given = ClickFilter(ad=ad, advertiser=advertiser)

    async def work_out(plan: Plan) -> Sequence[str]:
        version, ads = await ads_in_force(cluster)
        if not version:
            raise UserError("no ads file is in force; `adflow ads apply FILE` gives one")
        rows = await _final_days(cluster, first, last)
        unbilled = await unbilled_days(cluster)
        if lost := [row["day"] for row in rows if row["day"] in unbilled]:
            raise UserError(f"an earlier release deleted the sums of {name_days(lost)}; leave those days out")
        # An advertiser whom the file gives a forgotten ad may be new to every day.
        names = await asyncio.to_thread(_advertisers, ads, rows) if advertiser else ()
        only = await checked(cluster, given, {"advertiser": names})
        for day in rows:
            await plan.reprice(day["day"], ads, only["ad"], advertiser)
        if not plan.unpriced:
            return file_notes(cluster)
        return [
            *file_notes(cluster),
            f"The ads file has no price on these days for {len(plan.unpriced):,} ads that had one, so their "
            f"clicks lose it: {name_some(sorted(plan.unpriced))}. --ad and --advertiser narrow a reprice.",
        ]

    words = "; ".join(_in_words(given)) or "every ad"
    request = _Request("reprice", first, last, words, id_ or uuid4().hex, reason, dry_run, expect)
    return await _carry_out(cluster, request, work_out)


@ROUTES.post("/api/adjustments/{number}/undo", "Take an adjustment back", Adjusted, limit=_ADJUSTMENTS)
async def undo(
    cluster: LiveCluster,
    *,
    number: Annotated[int, Field(ge=1, description="The adjustment to take back.")],
    reason: Reason | None = None,
    dry_run: DryRun = False,
    expect: Expect = None,
    id_: CommandId = None,
) -> Answer:
    """The amount follows from today's prices and credits, so it need not be the opposite of the other's."""
    known = (await Corrections.read(cluster)).adjustments
    if number > len(known):
        raise NotFoundError(
            f"there is no adjustment {number}; `adflow adjust list` shows the {len(known)} so far"
        )
    undone = known[number - 1]
    first, last = undone["first_day"], undone["last_day"]

    async def work_out(plan: Plan) -> Sequence[str]:
        chain = [each for each in plan.corrections.adjustments if each["origin"] == undone["origin"]]
        if later := [str(each["number"]) for each in chain if each["number"] > number]:
            raise UserError(f"adjustment {number} was taken back by {', and that by '.join(later)}")
        rows: list[Answer] = [{"day": day} for day in undone["days"]]
        if chain[0]["kind"] == "credit" and len(chain) % 2 == 0:
            rows = [row for day in undone["days"] for row in await _final_days(cluster, day, day)]
            await _days_with_clicks(cluster, rows)
        for day in rows:
            await plan.undo(undone, day)
        return []

    request = _Request(
        "undo", first, last, f"adjustment {number}", id_ or uuid4().hex, reason, dry_run, expect, undone
    )
    return await _carry_out(cluster, request, work_out)


async def _carry_out(
    cluster: LiveCluster, request: _Request, work_out: Callable[[Plan], Awaitable[Sequence[str]]]
) -> Answer:
    """Work the adjustment out, and again whenever another takes its number first."""
    warnings: Sequence[str] = []
    digest = request.expect
    while True:
        corrections = await Corrections.read(cluster)
        if made := next((each for each in corrections.adjustments if each["id"] == request.id), None):
            if any(
                made[name] != getattr(request, name) for name in ("kind", "first_day", "last_day", "scope")
            ):
                raise UserError(
                    f"id: adjustment {made['number']} was sent with it; give this an id of its own"
                )
            return _answer(await _describe(corrections, made), digest, warnings)
        warnings = await work_out(plan := Plan(corrections))
        plan.finish()
        if request.expect not in (None, digest := plan.digest):
            message = "the figures are no longer those that were shown, so nothing was changed; ask again"
            raise ConflictError(message, corrections.newest, [])
        adjustment = _adjustment(cluster, request, plan)
        if request.dry_run or not adjustment["days"]:
            shown = _shown(adjustment, None, plan.advertisers) | {"number": None}
            return _answer(shown, digest, warnings)
        await _send(cluster, adjustment, plan)


def _adjustment(cluster: Cluster, request: _Request, plan: Plan) -> StoredAdjustment:
    number, undone = plan.corrections.newest + 1, request.undone
    return StoredAdjustment(
        number=number,
        kind=request.kind,
        id=request.id,
        attempt=uuid4().hex,
        time_ms=cluster.now_ms(),
        actor=cluster.actor,
        reason=request.reason or "",
        first_day=request.first_day,
        last_day=request.last_day,
        # Every adjustment of a chain has the same days, so that whoever reads one day finds the whole chain.
        days=undone["days"] if undone else plan.days,
        scope=request.scope,
        undoes=undone["number"] if undone else None,
        origin=undone["origin"] if undone else number,
        clicks=plan.clicks,
        amount=as_money(sum(plan.advertisers["micros"].to_list())),
        parts=len(plan.parts),
    )


async def _send(cluster: LiveCluster, adjustment: StoredAdjustment, plan: Plan) -> None:
    """It returns once some adjustment has this one's number."""
    number = adjustment["number"]

    async def is_taken() -> bool:
        return (await Corrections.read(cluster, [])).newest >= number

    parts = [(PARTS, 0, [(number, f"{adjustment['attempt']}\t{key}", text)]) for key, text in plan.parts]
    await submit(
        cluster, [*parts, (REQUESTS, 0, [adjustment])], is_taken, "sending it again is harmless", _WAIT_S
    )


def _answer(adjustment: Answer, digest: str | None, warnings: Sequence[str]) -> Answer:
    number, period = adjustment["number"], f"{adjustment['from']} to {adjustment['to']}"
    figures = f"Clicks: {adjustment['clicks']:,}. Change in net: {Decimal(adjustment['amount']):,}."
    if number:
        summary = [f"Made adjustment {number}, for {period}.", figures]
    elif adjustment["days"]:
        summary = [f"This would adjust {period}.", figures]
    else:
        summary = [f"There is nothing to change from {period}, so no adjustment is made."]
    answer = {"adjustment": adjustment, "made": bool(number), "digest": digest}
    return answer | {"warnings": warnings, "summary": summary}


async def _final_days(cluster: Cluster, first: str, last: str) -> list[Answer]:
    """The range's days that have had clicks, as `days` lists them. Raises UserError if one is open."""
    covered = await days(cluster, from_=first, to=last)
    if still_open := [row["day"] for row in covered["days"] if not row["final"]]:
        raise UserError(
            f"only final days are adjusted, and these are open: {name_days(still_open)}. "
            "New rules and prices still change them, and `adflow days close` makes them final"
        )
    expired = [{"day": day, "final": True, "expired": True} for day in covered["expired"]]
    if not (rows := sorted(covered["days"] + expired, key=lambda row: row["day"])):
        raise UserError(f"no day from {first} to {last} has clicks")
    return rows


async def _days_with_clicks(cluster: Cluster, rows: list[Answer]) -> list[Answer]:
    """Raises UserError unless each still has its single clicks."""
    gone = [row["day"] for row in rows if row.get("expired")]
    gone += await without_clicks(cluster, [row for row in rows if not row.get("expired")])
    if gone:
        raise UserError(
            f"a credit needs the single clicks, and those of {name_days(sorted(gone))} are past "
            "ADFLOW_HISTORY_DAYS or were never kept; leave those days out"
        )
    return rows


def _advertisers(ads: Ads, rows: list[Answer]) -> set[str]:
    terms = (ads.terms_of(ad, row["day"]) for ad in ads for row in rows)
    return {each[0] for each in terms if each and each[0]}


def _in_words(only: Mapping[str, Any]) -> Iterator[str]:
    for name, values in only.items():
        if values:
            yield f"{name} ({len(values):,} named)" if name in _PERSONAL else f"{name} {name_some(values)}"


class Adjustments(Shape):
    adjustments: list[Adjustment]
    next: str | None


@ROUTES.get("/api/adjustments", "The credits, reprices and undos", Adjustments)
async def list_adjustments(
    cluster: Cluster,
    *,
    month: Annotated[Month, about("Only those made in this month, such as 2020-09.")] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Answer:
    """The oldest comes first."""
    page, corrections, found = Page(limit, cursor), await Corrections.read(cluster), []
    for adjustment in corrections.adjustments:
        key, made_on = number_key(adjustment["number"]), day_of(adjustment["time_ms"], cluster.settings.zone)
        if key > page.after and made_on.startswith(month or ""):
            found.append((key, adjustment))
    rows, next_ = page.cut([found])
    return {
        "adjustments": [await _describe(corrections, adjustment) for _, adjustment in rows],
        "next": next_,
    }


async def _describe(corrections: Corrections, adjustment: StoredAdjustment) -> Answer:
    undos = (each["number"] for each in corrections.adjustments if each["undoes"] == adjustment["number"])
    return _shown(adjustment, next(undos, None), await corrections.frames([adjustment], "advertisers", ""))


def _shown(adjustment: Mapping[str, Any], undone_by: int | None, advertisers: pl.DataFrame) -> Answer:
    return {
        **{name: adjustment[name] for name in ("number", "kind", "time_ms", "actor", "reason")},
        "from": adjustment["first_day"],
        "to": adjustment["last_day"],
        **{name: adjustment[name] for name in ("days", "scope", "undoes", "clicks", "amount")},
        "undone_by": undone_by,
        "advertisers": [
            {"advertiser": name, "clicks": clicks, "amount": as_money(micros)}
            for name, clicks, micros in advertisers.sort("advertiser").iter_rows()
        ],
    }
