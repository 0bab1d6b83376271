"""The routes of the blacklist, of operators' commands and of single users."""

from datetime import date, datetime
from typing import Literal

from adflow.jobs.clicks.api.bans import blacklist, near_limit, users
from adflow.jobs.clicks.api.operators import command_many, command_one
from adflow.jobs.clicks.api.routes.days import DetailGone, Moved, Tally
from adflow.jobs.clicks.api.why import preview, why
from adflow.jobs.clicks.verdict import Action
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

# A command holds its slot until a worker has applied it, so commands must not take the slots of look-ups.
_COMMANDS = ConcurrencyLimit("commands", running=64, waiting=256, scans=False)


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
    taken_back_amount: str | None
    restored_amount: str | None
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
    clicks: int | None
    """The user's clicks that the rule counted in that window, or null if they are no longer kept."""
    counted: int | None
    """What passed `over`: those clicks, or their values of `distinct`."""
    minutes: list[Minute]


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


class FoundUser(Shape):
    user: str
    state: Literal["banned", "allowed", "clear"]
    clicks: int
    """On the open days."""


class FoundUsers(Shape):
    users: list[FoundUser]
    total: int
    more: int


class Effect(Moved):
    action: Action
    banned_from: date | None
    still_marked: int
    """The clicks of the open days that would stay invalid by a mark."""
    note: str | None
    final_days: list[date]
    """The days whose ban it would change, were they not final."""


class Preview(Shape):
    preview: list[Effect]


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
    Route("GET", "/api/users", "Users by a part of their id, or the allowed ones", users, FoundUsers),
    Route("GET", "/api/users/{user}/preview", "What a ban, unban or allow would do now", preview, Preview),
]
