"""The routes that find users and preview a command, and what each answers."""

from datetime import date
from typing import Literal

from adflow.jobs.clicks.queries.preview import preview
from adflow.jobs.clicks.queries.users import users
from adflow.jobs.clicks.verdict import Action
from adflow.web.route import Route, Shape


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
    Route("GET", "/api/users", "Users by a part of their id, or the allowed ones", users, FoundUsers),
    Route("GET", "/api/users/{user}/preview", "What a ban, unban or allow would do now", preview, Preview),
]
