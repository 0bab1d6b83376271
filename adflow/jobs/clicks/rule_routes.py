"""The routes of the rules, and what each answers."""

from datetime import date
from typing import Literal

from adflow.jobs.clicks.ban_routes import WHAT_IFS, DetailGone, Tally
from adflow.jobs.clicks.queries.rule_activity import rule_timeline, rule_top
from adflow.jobs.clicks.queries.rules import history, rules
from adflow.jobs.clicks.rules.applying import apply_rules, rule_file
from adflow.jobs.clicks.rules.limits import MAX_REQUEST_BYTES
from adflow.jobs.clicks.rules.model import Mode
from adflow.jobs.clicks.rules.trial import what_if_rules
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

_APPLICATIONS = ConcurrencyLimit("rule files", running=1, waiting=16, scans=False)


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


ROUTES = [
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
        limit=WHAT_IFS,
        role="read",
        max_body_bytes=MAX_REQUEST_BYTES,
    ),
]
