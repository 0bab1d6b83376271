"""The search job's stages: filter_cities → find_searchers → count_searchers → rank_keywords."""

from adflow.engine.job import Job, Source, Stage
from adflow.jobs.searches import rules, schema, tables
from adflow.jobs.searches.report import top_keywords
from adflow.settings import Settings


def build(settings: Settings) -> Job:
    stages = (
        Stage(
            "filter_cities",
            rules.filter_cities,
            "Check each search, and send those from the chosen cities to their user's partition.",
            source=Source(settings.search_topic, schema.SEARCH),
        ),
        Stage(
            "find_searchers",
            rules.find_searchers,
            "Pass on each user's first search of the day for a keyword.",
            tables=(tables.SEARCHERS,),
        ),
        Stage(
            "count_searchers",
            rules.count_searchers,
            "Count distinct users per day and keyword.",
            tables=(tables.KEYWORD_USERS,),
        ),
        Stage(
            "rank_keywords",
            rules.rank_keywords,
            "Keep each day's top keywords.",
            tables=(tables.SHORTLIST, tables.TOP_KEYWORDS),
            on_close=rules.mark_final,
        ),
    )
    return Job("searches", stages, (top_keywords,))
