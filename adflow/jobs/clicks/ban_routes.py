"""The routes of the blacklist, and what each answers."""

from datetime import date, datetime
from typing import Literal

from adflow.jobs.clicks.commands import command_many, command_one
from adflow.jobs.clicks.queries.blacklist import blacklist
from adflow.jobs.clicks.queries.near_limit import near_limit
from adflow.jobs.clicks.queries.what_if import what_if
from adflow.jobs.clicks.queries.why import why
from adflow.jobs.clicks.verdict import Action
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

# A command holds its slot until a worker has applied it, so commands must not take the slots of look-ups.
_COMMANDS = ConcurrencyLimit("commands", running=64, waiting=256, scans=False)
WHAT_IFS = ConcurrencyLimit("what-ifs", running=1, waiting=16, scans=True, wait_s=3)


class Tally(Shape):
    gross: int
    valid: int
    invalid: int


class RankedAd(Shape):
    ad: str
    clicks: int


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


ROUTES = [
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
        limit=WHAT_IFS,
    ),
]
