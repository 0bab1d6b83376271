"""The search job's agents.

                       by user           by keyword          by day
topic ─ filter_cities ─▶ find_searchers ─▶ count_searchers ─▶ rank_keywords
"""

from collections import Counter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.job import Job, Source, agent
from adflow.engine.ranking import top
from adflow.engine.state.table import shard_of
from adflow.jobs.searches.queries import top_keywords
from adflow.jobs.searches.schema import SEARCH
from adflow.jobs.searches.tables import KEYWORD_USERS, SEARCHERS, SHORTLIST, TOP_KEYWORDS
from adflow.settings import Settings

# An item is (user, keyword).
SEARCHES: Channel[tuple[str, str]] = Channel("find_searchers", "searches")
# An item is a keyword, and how many more users have searched for it.
NEW_USERS: Channel[tuple[str, int]] = Channel("count_searchers", "users")
# An item is [keyword, all its users so far].
LEADERS: Channel[list[Any]] = Channel("rank_keywords", "leaders")

# The largest ADFLOW_TOP_N, so that a new value needs no recount.
_SHORTLIST_SIZE = 100


@agent()
def filter_cities(batch: Batch) -> None:
    """Check each search, and send those from the chosen cities to their user's partition."""
    cities = set(batch.settings.search_cities)
    for day, searches in batch.records.items():
        passed = [(user, keyword) for _, keyword, user, city in searches if not cities or city in cities]
        batch.scatter(SEARCHES, passed, by=0, day=day)


@agent(SEARCHES, tables=(SEARCHERS,))
def find_searchers(batch: Batch) -> None:
    """Pass on each user's first search of the day for a keyword."""
    for day, searches in batch.received(SEARCHES).items():
        keywords = {f"{day}\t{user}\t{keyword}": keyword for user, keyword in searches}
        for key in batch.rows(SEARCHERS).load(keywords):
            del keywords[key]
        batch.rows(SEARCHERS).update(dict.fromkeys(keywords, 1))
        batch.scatter(NEW_USERS, list(Counter(keywords.values()).items()), by=0, day=day)


@agent(NEW_USERS, tables=(KEYWORD_USERS,))
def count_searchers(batch: Batch) -> None:
    """Count distinct users per day and keyword."""
    for day, items in batch.received(NEW_USERS).items():
        users: Counter[str] = Counter()
        for keyword, added in items:
            users[keyword] += added
        keywords = {f"{day}\t{keyword}": keyword for keyword in users}
        for key, before in batch.rows(KEYWORD_USERS).load(keywords).items():
            users[keywords[key]] += before
        batch.rows(KEYWORD_USERS).update({key: users[keyword] for key, keyword in keywords.items()})
        # Counts only grow, so a keyword that is not among these cannot lead the day until it grows again.
        leaders = top(users, _SHORTLIST_SIZE)
        batch.send(LEADERS, shard_of(day, batch.settings.partitions), leaders, day)


def mark_final(batch: Batch, day: str) -> None:
    if result := batch.rows(TOP_KEYWORDS).get(day):
        batch.rows(TOP_KEYWORDS).put(day, result | {"final": True})


@agent(LEADERS, tables=(SHORTLIST, TOP_KEYWORDS), on_close=mark_final)
def rank_keywords(batch: Batch) -> None:
    """Keep each day's top keywords."""
    shortlists = batch.rows(SHORTLIST)
    if batch.woken:  # ADFLOW_TOP_N may have changed
        for day, shortlist in shortlists.scan():
            _publish(batch, day, shortlist)
    for day, leaders in batch.received(LEADERS).items():
        before = shortlists.get(day, [])
        shortlist = top(dict(before + leaders), _SHORTLIST_SIZE)
        if shortlist != before:
            shortlists.put(day, shortlist)
            _publish(batch, day, shortlist)


def _publish(batch: Batch, day: str, shortlist: list[list[object]]) -> None:
    result = batch.rows(TOP_KEYWORDS).get(day, {"keywords": [], "final": False})
    keywords = shortlist[: batch.settings.top_n]
    if keywords != result["keywords"] and not result["final"]:
        batch.rows(TOP_KEYWORDS).put(day, result | {"keywords": keywords})


def build(settings: Settings) -> Job:
    source = Source(settings.search_topic, SEARCH)
    stages = (filter_cities.reading(source), find_searchers, count_searchers, rank_keywords)
    return Job("searches", stages, (top_keywords,))
