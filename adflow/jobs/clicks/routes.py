"""The click job's routes, and what each answers."""

from datetime import date, datetime
from decimal import Decimal

from pydantic import ConfigDict, Field

from adflow.jobs.clicks import ban_routes, rule_routes, user_routes
from adflow.jobs.clicks.ban_routes import RankedAd, Tally
from adflow.jobs.clicks.queries.ad_names import ad_names
from adflow.jobs.clicks.queries.bill import bill
from adflow.jobs.clicks.queries.counts import counts
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.top import top_ads
from adflow.jobs.clicks.queries.trend import trend
from adflow.jobs.clicks.single_clicks import single_clicks
from adflow.web.limits import LOOKUPS
from adflow.web.route import Route, Shape


class Ledger(Shape):
    """read = valid + invalid + rejected + skipped + duplicate + in_flight"""

    read: int
    valid: int
    invalid: int
    rejected: int
    skipped: int
    duplicate: int
    in_flight: int


class DayTotals(Tally):
    day: date
    final: bool
    closes_ms: int | None
    expires_ms: int | None
    rules_version: int | None = None
    """On a final day that closed under rules, their version."""


class Days(Shape):
    days: list[DayTotals]
    """The days with clicks that the answer covers."""
    expired: list[date]
    """The days that it would cover, but whose results are gone."""


class Page(Days):
    next: str | None
    """The cursor of the next page, or null on the last."""


class Ranking(Shape):
    day: date
    area: str
    province: str | None = None
    ads: list[RankedAd]
    final: bool


class TopAds(Page):
    top: list[Ranking]


class Clicks(Shape):
    """Only `valid` is known for the hours of a day in `valid_only`."""

    gross: int | None
    valid: int
    invalid: int | None


class Count(Clicks):
    day: date | None = None
    hour: datetime | None = None
    ad: str | None = None
    publisher: str | None = None
    reason: str | None = None
    """Null for the valid clicks."""
    invalid_share: float | None = None
    """By publisher: the invalid clicks as a part of the gross ones, from 0 to 1."""
    province: str | None = None
    city: str | None = None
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
    """With `sort`: the rows of all pages. `more` counts those after this page, and `totals` sums them all."""
    more: int | None = None
    totals: Clicks | None = None


class Hour(Shape):
    start: datetime
    end: datetime
    end_ms: int
    ads: dict[str, list[int]]
    """By ad, the valid clicks in each of the 60 minutes."""


class Trend(Page):
    trend: Hour


class SingleClick(Shape):
    """The further fields of the answer's `fields` come before `valid`, each as text or null."""

    model_config = ConfigDict(extra="allow")

    time_ms: int
    day: date
    user: str
    ad: str
    province: str
    city: str
    valid: bool
    reason: str | None
    marked_by: list[str]
    """Every rule that marks it, in shadow too, and `blacklist` if its user is banned."""


class SingleClicks(Page):
    clicks: list[SingleClick]
    fields: list[str]
    detail_gone: list[date]
    """The final days that are left out, since their clicks were not kept."""
    note: str | None


class Amounts(Tally):
    amount: Decimal
    """The price of the valid clicks."""
    waived: Decimal
    """The price of the invalid clicks."""
    unpriced: int
    """The valid clicks that have no price."""


class BillLine(Amounts):
    advertiser: str
    campaign: str | None = None
    ad: str | None = None
    name: str | None = None
    day: date | None = None


class Waived(Shape):
    reason: str
    invalid: int
    waived: Decimal


class Bill(Days):
    bill: list[BillLine]
    more: int
    """The lines that `largest` has left out. `total` and `waived` cover them too."""
    total: Amounts
    waived: list[Waived]
    from_: date = Field(alias="from")
    to: date
    empty_days: list[EmptyDays]
    final: bool
    notes: list[str]
    """What keeps the bill open, and what it lacks."""


class AdName(Shape):
    ad: str
    name: str | None
    day: date
    """The day whose name it is."""


class AdNames(Shape):
    ads: list[AdName]


ROUTES = [
    Route(
        "GET",
        "/api/ledger",
        "Where every click that was read now stands",
        ledger,
        Ledger,
        under="ledger",
        limit=LOOKUPS,
    ),
    Route("GET", "/api/days", "The days that have clicks, with their totals", days, Days, limit=LOOKUPS),
    Route("GET", "/api/top-ads", "Each day's top ads, by area or by province", top_ads, TopAds),
    Route(
        "GET",
        "/api/counts",
        "Clicks down to the city, or summed by time, ad, publisher, reason or place",
        counts,
        Counts,
    ),
    Route("GET", "/api/trend", "Valid clicks per ad in each minute of an hour", trend, Trend),
    Route("GET", "/api/clicks", "Single clicks with their verdicts", single_clicks, SingleClicks),
    Route("GET", "/api/bill", "What the valid clicks of a month or of some days come to", bill, Bill),
    Route("GET", "/api/ads", "The names of some ads", ad_names, AdNames),
    *ban_routes.ROUTES,
    *rule_routes.ROUTES,
    *user_routes.ROUTES,
]
