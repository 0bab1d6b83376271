"""The routes of the rules and their versions."""

from datetime import date
from decimal import Decimal
from typing import Literal

from adflow.jobs.clicks.api.apply import apply_rules, rule_file
from adflow.jobs.clicks.api.routes.days import DayTotals, DetailGone
from adflow.jobs.clicks.api.rules import history, rule_timeline, rule_top, rules
from adflow.jobs.clicks.rules.file import MAX_REQUEST_BYTES
from adflow.jobs.clicks.rules.model import Mode
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

APPLICATIONS = ConcurrencyLimit("files", running=1, waiting=16, scans=False)


# What the ads share.


class InForce(Shape):
    version: int
    """It is 0 if no file was ever applied."""
    reason: str | None
    actor: str | None
    time_ms: int | None


class FileText(Shape):
    version: int
    text: str


class Moved(Shape):
    clicks: int
    """The clicks of the open days whose verdict, price or advertiser the version changed."""
    amount: Decimal | None
    """The change in those days' amount. Null for a version of release 2."""


class Applied(Moved):
    version: int
    changed: bool
    warnings: list[str]
    summary: list[str]


# Rules.


class NamedRule(Shape):
    rule: str
    mode: Mode


class RuleFigures(NamedRule):
    marked: int
    """The clicks that it marks."""
    invalid: int
    """The clicks whose reason it is."""


class JudgedDay(DayTotals):
    rules_version: int


class Rules(InForce):
    judged: bool
    """False while the open days are being judged again, and the figures are partial."""
    rules: list[RuleFigures]
    days: list[JudgedDay]
    expired: list[date]


class StoredList(Shape):
    name: str
    field: str | None
    """Null for a list that no rule names."""
    test: Literal["in", "in_ranges"] | None
    items: int | None
    """Its distinct values, or its ranges once they are merged."""
    text: str | None = None


class RulesText(FileText):
    lists: list[StoredList]


class MovedClicks(Moved):
    taken_back: int
    """The stored clicks that the version made invalid."""
    restored: int


class RulesVersion(InForce, MovedClicks):
    rules: list[NamedRule]
    added: list[str]
    changed: list[str]
    removed: list[str]
    reordered: bool


class RulesHistory(Shape):
    versions: list[RulesVersion]
    next: str | None


class AppliedRules(Applied, MovedClicks):
    judged: bool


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


ROUTES = [
    Route("GET", "/api/rules", "The rules in force, with the clicks of each", rules, Rules),
    Route(
        "POST",
        "/api/rules",
        "Put a rules file in force",
        apply_rules,
        AppliedRules,
        limit=APPLICATIONS,
        writes=True,
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
    Route("GET", "/api/rules/file", "The text of a version of the rules", rule_file, RulesText),
    Route("GET", "/api/rules/history", "The versions of the rules", history, RulesHistory),
    Route("GET", "/api/rules/timeline", "Each rule's clicks through a day", rule_timeline, RulesTimeline),
    Route("GET", "/api/rules/top", "The users, IPs and publishers that a rule marks most", rule_top, RuleTop),
]
