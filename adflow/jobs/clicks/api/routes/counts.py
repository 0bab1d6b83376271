"""The routes that ask questions of the clicks: counts, single clicks, what-ifs and conversions."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from pydantic import ConfigDict

from adflow.jobs.clicks.api.clicks import single_clicks, typed_clicks
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.events import conversions
from adflow.jobs.clicks.api.filters import names_of_ads, suggest_names
from adflow.jobs.clicks.api.routes.days import DetailGone, Page, RankedAd, Tally
from adflow.jobs.clicks.api.routes.rules import RuleFigures
from adflow.jobs.clicks.api.what_if import what_if, what_if_rules
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.web.downloads import EXPORTS, NAMERS
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

_WHAT_IFS = ConcurrencyLimit("what-ifs", running=1, waiting=16, scans=True, wait_s=3)


class Figures(Shape):
    """A figure that cannot be known is null. With `brief` there are only the numbers of clicks."""

    gross: int | None
    valid: int
    invalid: int | None
    amount: Decimal | None = None
    """The price of the valid clicks, before any adjustment."""
    waived: Decimal | None = None
    """The price of the invalid clicks."""
    impressions: int | None = None
    ctr: float | None = None
    """Valid clicks over impressions."""
    conversions: int | None = None
    """The valid clicks that are converted."""
    cvr: float | None = None
    """Conversions over valid clicks."""


class Count(Figures):
    """It has the fields that it is summed by, which include any x_ field, each as text or null."""

    model_config = ConfigDict(extra="allow")

    day: date | None = None
    hour: datetime | None = None
    advertiser: str | None = None
    campaign: str | None = None
    ad: str | None = None
    name: str | None = None
    """By ad: its name."""
    publisher: str | None = None
    reason: str | None = None
    """Null for the valid clicks."""
    area: str | None = None
    province: str | None = None
    city: str | None = None
    user: str | None = None
    """Null for those who have been forgotten."""
    ip: str | None = None
    subnet: str | None = None
    agent: str | None = None
    invalid_share: float | None = None
    """By publisher: the invalid clicks as a part of the gross ones, from 0 to 1."""
    invalid_bound: float | None = None
    """The lower end of that share's 95% Wilson interval. It is low where clicks are few, so rank by it."""
    final: bool


class EmptyDays(Shape):
    """Consecutive days with no clicks."""

    first: date
    last: date
    final: bool
    """Whether a click for these days would be rejected as late."""


class Counts(Page):
    counts: list[Count]
    empty_days: list[EmptyDays]
    final: bool
    """Whether nothing can change the numbers of the days asked for."""
    valid_only: list[date] | None = None
    """By hour: the days that release 1 stored, which have no gross or invalid clicks by hour."""
    total: int | None = None
    """With `sort` or `top`: the rows of all pages. `more` counts those to come, and `totals` sums all."""
    more: int | None = None
    totals: Figures | None = None
    detail_gone: list[date]
    """The final days that are left out, since the question needs their clicks and those were not kept."""
    notes: list[str]
    """What some of the days cannot give, and why."""


class SingleClick(Shape):
    """The further fields of the answer's `fields` come before `valid`, each as text or null."""

    model_config = ConfigDict(extra="allow")

    time_ms: int
    day: date
    user: str | None
    """Null for one who has been forgotten."""
    ad: str
    province: str
    city: str
    valid: bool
    reason: str | None
    marked_by: list[str]
    """Every rule that marks it, in shadow too, and `blacklist` if its user is banned."""
    price: Decimal | None
    """Its cost, or else its ad's newest price for that day. An invalid click has one too."""
    credited: bool
    billed: Decimal | None
    """Its price before any reprice, as `amount` and `waived` count it."""
    name: str | None
    campaign: str | None
    advertiser: str


class SingleClicks(Page, DetailGone):
    clicks: list[SingleClick]
    fields: list[str]


class Name(Shape):
    value: str
    name: str | None
    """An ad's name."""


class Names(Shape):
    names: list[Name]


class ChangeCounts(Shape):
    banned: int
    freed: int
    earlier: int
    later: int


class ChangedUser(Shape):
    user: str
    change: Literal["banned", "freed", "earlier", "later"]
    clicks: int
    day: date | None
    day_after: date | None
    valid_change: int


class ChangedDay(Shape):
    day: date
    valid: int
    valid_after: int


class ChangedRanking(Shape):
    day: date
    by: Literal["area", "province"]
    place: str
    ads: list[RankedAd]
    ads_after: list[RankedAd]
    reordered: bool


class Changes(DetailGone):
    threshold: int
    current_threshold: int
    changes: ChangeCounts
    users: list[ChangedUser]
    more_users: int
    days: list[ChangedDay]
    top: list[ChangedRanking]


class WhatIf(Shape):
    what_if: Changes


class TriedDay(Tally):
    day: date
    valid_after: int
    invalid_after: int
    final: bool


class TriedBan(Shape):
    rule: str
    users: int
    """Those whom it would ban, of whom some may be banned already."""


class TriedRules(DetailGone):
    rules: list[RuleFigures]
    rules_now: list[RuleFigures]
    days: list[TriedDay]
    bans: list[TriedBan]
    """For each rule that bans."""
    banned: int
    """The users whom the rules would ban, and who are not banned now."""
    warnings: list[str]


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


ROUTES = [
    Route("GET", "/api/counts", "Clicks, money, impressions and conversions, by any fields", counts, Counts),
    Route(
        "GET", "/api/names", "Names that are near some text, to suggest as one types", suggest_names, Names
    ),
    Route("GET", "/api/clicks", "Single clicks with their verdicts", single_clicks, SingleClicks),
    Route(
        "GET",
        "/api/what-if",
        "What another threshold would change on the open days",
        what_if,
        WhatIf,
        limit=_WHAT_IFS,
    ),
    Route(
        "POST",
        "/api/what-if",
        "What other rules would mark, on the open days or on any that are named",
        what_if_rules,
        TriedRules,
        limit=_WHAT_IFS,
        role="read",
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
    Route(
        "GET", "/api/conversions", "Each day's conversions, and those with no click", conversions, Conversions
    ),
]

EXPORTS["/api/clicks", "clicks"] = Route("GET", "/api/clicks", "", typed_clicks, SingleClicks)
NAMERS["ad"] = names_of_ads
