"""The routes that correct the bill of final days: credit, reprice and undo, and the list of those.

The worker that is asked works the change out (`adjust_plan.py`), and sends it to shard 0 to be numbered and
stored (`adjustments.py`). A dry run stops before the sending.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
from adflow.jobs.clicks.api.adjust_plan import Plan
from adflow.jobs.clicks.api.ads import ads_in_force, file_notes
from adflow.jobs.clicks.api.bill import unbilled_days
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.filters import ClickFilter, CreditFilter, checked
from adflow.jobs.clicks.api.rule_file import Lists, read_request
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
    id: str | None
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
    refuses_empty_filters=True,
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
    scope, enforced, warnings = _in_words(given), None, list[str]()
    if rules is not None:
        file, warnings = await read_request(cluster, rules, lists)
        if not (enforced := [rule for rule in file.rules if rule.mode == "enforce"]):
            raise UserError("rules: the file has no enforced rule, so it would credit no click")
        scope.append(f"marked by {name_some([rule.name for rule in enforced])}")

    async def work_out(plan: Plan) -> Sequence[str]:
        only = await checked(cluster, given)
        await plan.credit(await _final_days(cluster, first, last), only, enforced)
        return warnings

    words = "; ".join(scope) or "every valid click"
    request = _Request("credit", first, last, words, id_, reason, dry_run, expect)
    return await _carry_out(cluster, request, work_out)


@ROUTES.post(
    "/api/adjustments/reprice",
    "Price final days by the ads in force",
    Adjusted,
    limit=_ADJUSTMENTS,
    refuses_empty_filters=True,
)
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
        final = await _final_days(cluster, first, last)
        if lost := sorted((await unbilled_days(cluster)).intersection(final)):
            raise UserError(f"an earlier release deleted the sums of {name_days(lost)}; leave those days out")
        # Only the file may know the name and the advertiser of an ad that was forgotten.
        advertisers = await asyncio.to_thread(ads.advertisers) if advertiser else ()
        only = await checked(cluster, given, {"advertiser": advertisers})
        only_ads = {*only["ad"], *await asyncio.to_thread(ads.named, ad)}
        await plan.reprice(final, ads, sorted(only_ads), advertiser)
        warnings = file_notes(cluster)
        if losing := sorted(plan.losing_ads):
            warnings.append(
                f"The ads file has no price or no advertiser on these days for {len(losing):,} ads that had "
                f"one, so their clicks lose it: {name_some(losing)}. --ad and --advertiser narrow a reprice."
            )
        return warnings

    words = "; ".join(_in_words(given)) or "every ad"
    request = _Request("reprice", first, last, words, id_, reason, dry_run, expect)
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
        await plan.undo(undone)
        return []

    request = _Request("undo", first, last, f"adjustment {number}", id_, reason, dry_run, expect, undone)
    return await _carry_out(cluster, request, work_out)


async def _carry_out(
    cluster: LiveCluster, request: _Request, work_out: Callable[[Plan], Awaitable[Sequence[str]]]
) -> Answer:
    """Work the adjustment out and send it, until one with its id is stored.

    That takes a further turn whenever another adjustment gets its number first. `work_out` gives warnings.
    """
    warnings: Sequence[str] = []
    id_, digest = request.id or uuid4().hex, request.expect
    while True:
        corrections = await Corrections.read(cluster)
        if made := next((each for each in corrections.adjustments if each["id"] == id_), None):
            _require_same(made, request)
            return _answer(await _describe(corrections, made), digest, warnings)
        warnings = await work_out(plan := Plan(corrections))
        digest = plan.finish()
        if request.expect not in (None, digest):
            message = "the figures are no longer those that were shown, so nothing was changed; ask again"
            raise ConflictError(message, corrections.newest, [])
        adjustment = _adjustment(cluster, id_, request, plan)
        if request.dry_run or not adjustment["days"]:
            return _answer(_shown(adjustment, None, plan.advertisers) | {"number": None}, digest, warnings)
        await _send(cluster, adjustment, plan)


def _require_same(made: Mapping[str, Any], request: _Request) -> None:
    if any(made[name] != getattr(request, name) for name in ("kind", "first_day", "last_day", "scope")):
        raise UserError(f"id: adjustment {made['number']} was sent with it; give this an id of its own")


def _adjustment(cluster: Cluster, id_: str, request: _Request, plan: Plan) -> StoredAdjustment:
    number, undone = plan.corrections.newest + 1, request.undone
    return StoredAdjustment(
        number=number,
        kind=request.kind,
        id=id_,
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


async def _final_days(cluster: Cluster, first: str, last: str) -> list[str]:
    """The range's days that have had clicks, expired ones too. Raises UserError if one is open."""
    covered = await days(cluster, from_=first, to=last)
    if still_open := [row["day"] for row in covered["days"] if not row["final"]]:
        raise UserError(
            f"only final days are adjusted, and these are open: {name_days(still_open)}. "
            "New rules and prices still change them, and `adflow days close` makes them final"
        )
    if not (names := sorted(covered["expired"] + [row["day"] for row in covered["days"]])):
        raise UserError(f"no day from {first} to {last} has clicks")
    return names


def _in_words(only: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} ({len(values):,} named)" if name in _PERSONAL else f"{name} {name_some(values)}"
        for name, values in only.items()
        if values
    ]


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
