"""The search job's Redis key and SQL table. A file in tables/mysql creates the table."""

from adflow.jobs.searches.tables import TOP_KEYWORDS
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.redis.keys import RedisKey, ranking
from adflow.settings import Settings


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
