"""Where the top keywords are read: Redis, MySQL and the route. A file in tables/mysql creates the table."""

from datetime import date

from adflow.jobs.searches.agents import TOP_KEYWORDS, keywords
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.redis.keys import RedisKey, ranking
from adflow.settings import Settings
from adflow.web.route import LOOKUPS, Route, Shape


def build(settings: Settings) -> list[RedisKey | SqlTable]:
    return [
        RedisKey("search:top:", "string", TOP_KEYWORDS, value=lambda row: ranking(row["keywords"])),
        SqlTable(
            "search_top3",
            TOP_KEYWORDS,
            ("date", "position"),
            ("keyword", "uv"),
            lambda day, row: [(day, position, *pair) for position, pair in enumerate(row["keywords"], 1)],
            scope="`date` = %s",
        ),
    ]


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
