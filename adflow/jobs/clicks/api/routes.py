"""The click job's routes, and the shape of each answer.

They lie apart from their queries, so that a command neither builds the shapes nor imports the web server.
"""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal

from pydantic import ConfigDict, Field

from adflow.jobs.clicks.api.apply import apply_rules, rule_file
from adflow.jobs.clicks.api.bans import blacklist, near_limit, users
from adflow.jobs.clicks.api.bill import ad_names, bill
from adflow.jobs.clicks.api.clicks import single_clicks
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import days, ledger, top_ads
from adflow.jobs.clicks.api.operators import command_many, command_one
from adflow.jobs.clicks.api.rules import history, rule_timeline, rule_top, rules
from adflow.jobs.clicks.api.trend import trend
from adflow.jobs.clicks.api.what_if import what_if, what_if_rules
from adflow.jobs.clicks.api.why import preview, why
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.jobs.clicks.rules.model import Mode
from adflow.jobs.clicks.verdict import Action
from adflow.web.limits import LOOKUPS, ConcurrencyLimit
from adflow.web.route import Route, Shape

# A command holds its slot until a worker has applied it, so commands must not take the slots of look-ups.
_COMMANDS = ConcurrencyLimit("commands", running=64, waiting=256, scans=False)
_WHAT_IFS = ConcurrencyLimit("what-ifs", running=1, waiting=16, scans=True, wait_s=3)

_APPLICATIONS = ConcurrencyLimit("rule files", running=1, waiting=16, scans=False)


class Tally(Shape):
    gross: int
    valid: int
    invalid: int


class RankedAd(Shape):
    ad: str
    clicks: int


# The ledger, days, top ads, counts, the trend, single clicks and bills.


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


# Bans, and another threshold.


class DetailGone(Shape):
    detail_gone: list[date]
    note: str | None


class Ban(Shape):
    user: str
    day: date
    cause: Literal["offence", "manual"]
    ad: str | None
    rule: str | None
    """The rule that the user broke on that day, if it was not the threshold."""
    changed_ms: int


class Blacklist(Shape):
    blacklist: list[Ban]
    total: int | None = None
    more: int | None = None
    next: str | None


class PastCommand(Shape):
    id: str
    time_ms: int
    action: Action
    reason: str
    actor: str | None
    day: date | None
    number: int
    ignored: bool
    skipped: Literal["allowed", "shared"] | None
    """Why a list of users left this one alone: they are allowed, or the id stands for many people."""
    source: Literal["operator", "mysql"]
    banned_before: date | None
    banned_from: date | None
    ended_allow: bool | None
    taken_back: int | None
    restored: int | None
    seen: bool | None
    settled: bool
    final_days: list[date]
    more_final_days: int


class Outcome(PastCommand):
    user: str


class OneCommand(Shape):
    command: Outcome
    summary: list[str]


class ManyCommands(Shape):
    commands: list[Outcome]
    summary: list[str]


class Minute(Shape):
    minute: datetime
    time_ms: int
    clicks: int


class Offence(Shape):
    day: date
    ad: str
    threshold: int
    time_ms: int
    forgiven: bool
    final: bool
    clicks: int | None
    minutes: list[Minute]


class RuleOffence(Shape):
    day: date
    rule: str
    by: list[str]
    distinct: str | None
    over: int
    per_ms: int
    """The length of the rule's windows, or 0 for the whole day."""
    window_ms: int
    """The start of the day's first window that passed the limit."""
    time_ms: int
    forgiven: bool
    final: bool


class ReasonClicks(Shape):
    reason: str
    clicks: int


class UserClicks(Tally):
    day: date
    ad: str
    final: bool


class Why(DetailGone):
    user: str
    banned: bool
    day: date | None
    rule: str
    threshold: int
    allowed: bool
    manual_day: date | None
    forgiven_through: date | None
    changed_ms: int | None
    settled: bool
    offences: list[Offence]
    more_offences: int
    rule_offences: list[RuleOffence]
    more_rule_offences: int
    totals: Tally
    reasons: list[ReasonClicks]
    clicks: list[UserClicks]
    more_clicks: int
    history: list[PastCommand]


class NearUser(Shape):
    user: str
    day: date
    ad: str
    clicks: int
    left: int


class NearLimit(DetailGone):
    near_limit: list[NearUser]
    total: int
    more: int
    threshold: int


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


# Rules.


class NamedRule(Shape):
    rule: str
    mode: Mode


class RuleFigures(NamedRule):
    marked: int
    """The clicks that it marks."""
    invalid: int
    """The clicks whose reason it is."""


class JudgedDay(Tally):
    day: date
    final: bool
    closes_ms: int | None
    expires_ms: int | None
    rules_version: int


class Rules(Shape):
    version: int
    """The version in force, or 0 if no rules were ever applied."""
    reason: str | None
    actor: str | None
    time_ms: int | None
    judged: bool
    """False while the open days are being judged again, and the figures are partial."""
    rules: list[RuleFigures]
    days: list[JudgedDay]
    expired: list[date]


class StoredList(Shape):
    name: str
    field: str
    test: Literal["in", "in_ranges"]
    items: int
    """Its distinct values, or its ranges once they are merged."""


class RulesText(Shape):
    version: int
    text: str
    lists: list[StoredList]


class MovedClicks(Shape):
    version: int
    taken_back: int
    """The stored clicks that the version's marks made invalid. Those that its bans did are not included."""
    restored: int


class RulesVersion(MovedClicks):
    time_ms: int
    actor: str | None
    reason: str
    rules: list[NamedRule]
    added: list[str]
    changed: list[str]
    removed: list[str]


class RulesHistory(Shape):
    versions: list[RulesVersion]
    next: str | None


class AppliedRules(MovedClicks):
    changed: bool
    judged: bool
    warnings: list[str]
    summary: list[str]


class RuleSeries(NamedRule):
    marked: list[int]
    invalid: list[int]


class RulesTimeline(Shape):
    day: date
    final: bool
    quarters: list[int]
    """The start of each quarter of an hour, in epoch milliseconds. A day with no clicks has none."""
    rules: list[RuleSeries]
    expired: list[date]
    note: str | None


class MarkedValue(Shape):
    value: str
    marked: int


class MarkedValues(Shape):
    field: Literal["user", "ip", "publisher"]
    values: list[MarkedValue]
    total: int
    """How many values have a marked click. `values` may hold fewer."""
    marked: int


class RuleTop(DetailGone):
    day: date
    rule: str
    top: list[MarkedValues]
    more: int
    """The values that `limit` left off, over all fields."""


class TriedDay(Tally):
    day: date
    valid_after: int
    invalid_after: int


class TriedRules(DetailGone):
    rules: list[RuleFigures]
    rules_now: list[RuleFigures]
    days: list[TriedDay]
    warnings: list[str]


# Users.


class FoundUser(Shape):
    user: str
    state: Literal["banned", "allowed", "clear"]
    clicks: int
    """On the open days."""


class FoundUsers(Shape):
    users: list[FoundUser]
    total: int
    more: int


class Effect(Shape):
    action: Action
    banned_from: date | None
    taken_back: int
    restored: int
    final_days: list[date]
    """The days whose ban it would change, were they not final."""


class Preview(Shape):
    preview: list[Effect]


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
    Route("GET", "/api/blacklist", "Who is banned, and from which day", blacklist, Blacklist),
    Route(
        "POST",
        "/api/blacklist",
        "Give one command for many users",
        command_many,
        ManyCommands,
        limit=_COMMANDS,
        writes=True,
    ),
    Route(
        "GET", "/api/blacklist/{user}", "Why a user is banned or not: the evidence and the history", why, Why
    ),
    Route(
        "POST",
        "/api/blacklist/{user}/{action}",
        "Ban, unban or allow a user",
        command_one,
        OneCommand,
        limit=_COMMANDS,
        writes=True,
    ),
    Route("GET", "/api/near-limit", "The users who are closest to a ban", near_limit, NearLimit),
    Route(
        "GET",
        "/api/what-if",
        "What another threshold would change on the open days",
        what_if,
        WhatIf,
        limit=_WHAT_IFS,
    ),
    Route("GET", "/api/rules", "The rules in force, with the clicks of each", rules, Rules),
    Route(
        "POST",
        "/api/rules",
        "Put a rules file in force",
        apply_rules,
        AppliedRules,
        limit=_APPLICATIONS,
        writes=True,
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
    Route("GET", "/api/rules/file", "The text of the rules in force", rule_file, RulesText),
    Route("GET", "/api/rules/history", "The versions of the rules", history, RulesHistory),
    Route("GET", "/api/rules/timeline", "Each rule's clicks through a day", rule_timeline, RulesTimeline),
    Route("GET", "/api/rules/top", "The users, IPs and publishers that a rule marks most", rule_top, RuleTop),
    Route(
        "POST",
        "/api/what-if",
        "What other rules would mark on the open days",
        what_if_rules,
        TriedRules,
        limit=_WHAT_IFS,
        role="read",
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
    Route("GET", "/api/users", "Users by a part of their id, or the allowed ones", users, FoundUsers),
    Route("GET", "/api/users/{user}/preview", "What a ban, unban or allow would do now", preview, Preview),
]
