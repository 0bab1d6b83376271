"""The routes of bills, prices and adjustments."""

from datetime import date
from decimal import Decimal

from pydantic import Field

from adflow.jobs.clicks.adjustments import Kind
from adflow.jobs.clicks.ads import MAX_CHARACTERS
from adflow.jobs.clicks.api.adjust import credit, list_adjustments, reprice, undo
from adflow.jobs.clicks.api.ads import ads_file, ads_history, apply_ads, show_ads
from adflow.jobs.clicks.api.bill import bill
from adflow.jobs.clicks.api.routes.counts import EmptyDays
from adflow.jobs.clicks.api.routes.days import Days, Tally
from adflow.jobs.clicks.api.routes.rules import APPLICATIONS, Applied, FileText, InForce, Moved
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

# Of two at once, one would have to be worked out again.
_ADJUSTMENTS = ConcurrencyLimit("adjustments", running=1, waiting=16, scans=True)


class Amounts(Tally):
    amount: Decimal
    """The price of the valid clicks."""
    waived: Decimal
    """The price of the invalid clicks."""
    unpriced: int
    """The valid clicks that have no price."""
    adjusted: Decimal
    """What adjustments have changed since the days closed."""
    net: Decimal
    """`amount` plus `adjusted`."""


class BillLine(Amounts):
    advertiser: str | None = None
    campaign: str | None = None
    ad: str | None = None
    name: str | None = None
    day: date | None = None
    publisher: str | None = None
    prices: list[Decimal]
    """The ads' prices that `amount` and `waived` come from, the lowest first."""
    own_cost: int
    """The clicks that had a cost of their own instead."""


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
    adjustments: list[int]
    """The numbers of those that changed these days, for any advertiser."""
    late: int
    """The clicks of these days, of any advertiser, that came after the closing."""
    rejected: int
    """Those that wait as rejects for another reason."""
    undated: int
    """The waiting rejects whose time cannot be read."""
    notes: list[str]
    """What keeps the bill open, and what it lacks."""


class AdName(Shape):
    ad: str
    name: str | None
    day: date
    """The day whose name it is."""


class AdRow(Shape):
    ad: str
    name: str | None
    campaign: str | None
    advertiser: str | None
    cpc: Decimal | None
    from_: date | None = Field(alias="from")
    to: date | None


class Ads(InForce):
    priced: bool
    """False while the open days are being priced again."""
    rows: list[AdRow]
    ads: list[AdName]
    notes: list[str]
    next: str | None


class AppliedAds(Applied):
    priced: bool


class AdsVersion(InForce, Moved):
    file: str | None
    """Its path, if it came from ADFLOW_ADS."""
    ads: int
    added: int
    changed: int
    removed: int


class AdsHistory(Shape):
    versions: list[AdsVersion]
    next: str | None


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


class Adjustments(Shape):
    adjustments: list[Adjustment]
    next: str | None


class Adjusted(Shape):
    adjustment: Adjustment
    made: bool
    """False for a dry run, and when there is nothing to change."""
    digest: str | None
    """Pass that of a dry run as `expect`."""
    warnings: list[str]
    summary: list[str]


ROUTES = [
    Route("GET", "/api/bill", "What the valid clicks of a month or of some days come to", bill, Bill),
    Route("GET", "/api/ads", "The ads in force, and the names of some", show_ads, Ads),
    Route(
        "POST",
        "/api/ads",
        "Put an ads file in force",
        apply_ads,
        AppliedAds,
        limit=APPLICATIONS,
        writes=True,
        # JSON writes a quote or a line end as two bytes.
        max_body_bytes=2 * MAX_CHARACTERS,
    ),
    Route("GET", "/api/ads/file", "The text of a version of the ads", ads_file, FileText),
    Route("GET", "/api/ads/history", "The versions of the ads", ads_history, AdsHistory),
    Route("GET", "/api/adjustments", "The credits, reprices and undos", list_adjustments, Adjustments),
    Route(
        "POST",
        "/api/adjustments/credit",
        "Credit valid clicks of final days",
        credit,
        Adjusted,
        limit=_ADJUSTMENTS,
        writes=True,
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
    Route(
        "POST",
        "/api/adjustments/reprice",
        "Price final days by the ads in force",
        reprice,
        Adjusted,
        limit=_ADJUSTMENTS,
        writes=True,
    ),
    Route(
        "POST",
        "/api/adjustments/{number}/undo",
        "Take an adjustment back",
        undo,
        Adjusted,
        limit=_ADJUSTMENTS,
        writes=True,
    ),
]
