"""The search job's route, and what it answers."""

from datetime import date

from adflow.jobs.searches.queries import keywords
from adflow.web.limits import LOOKUPS
from adflow.web.route import Route, Shape


class Keyword(Shape):
    keyword: str
    users: int


class KeywordDay(Shape):
    day: date
    total: int
    keywords: list[Keyword]
    final: bool


class Keywords(Shape):
    days: list[KeywordDay]
    expired: list[date]
    """The days asked for whose keywords are gone."""


ROUTES = [Route("GET", "/api/keywords", "Each day's top search keywords", keywords, Keywords, limit=LOOKUPS)]
