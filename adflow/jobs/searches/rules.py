"""Counts each keyword's distinct users, and ranks the keywords of each day."""

from collections import Counter

from adflow.engine.batch import Batch
from adflow.engine.ranking import top
from adflow.engine.state.table import shard_of
from adflow.jobs.searches.tables import KEYWORD_USERS, SEARCHERS, SHORTLIST, TOP_KEYWORDS

# The largest ADFLOW_TOP_N, so that a new value needs no recount.
_SHORTLIST_SIZE = 100


def filter_cities(batch: Batch) -> None:
    cities = set(batch.settings.search_cities)
    for day, searches in batch.records.items():
        passed = [(user, keyword) for _, keyword, user, city in searches if not cities or city in cities]
        batch.scatter("find_searchers", "searches", passed, by=0, day=day)


def find_searchers(batch: Batch) -> None:
    """A user counts for a keyword only at their first search for it that day."""
    for day, searches in batch.received("searches").items():
        keywords = {f"{day}\t{user}\t{keyword}": keyword for user, keyword in searches}
        for key in batch.rows(SEARCHERS).load(keywords):
            del keywords[key]
        batch.rows(SEARCHERS).update(dict.fromkeys(keywords, 1))
        batch.scatter("count_searchers", "users", list(Counter(keywords.values()).items()), by=0, day=day)


def count_searchers(batch: Batch) -> None:
    for day, items in batch.received("users").items():
        users: Counter[str] = Counter()
        for keyword, added in items:
            users[keyword] += added
        keywords = {f"{day}\t{keyword}": keyword for keyword in users}
        for key, before in batch.rows(KEYWORD_USERS).load(keywords).items():
            users[keywords[key]] += before
        batch.rows(KEYWORD_USERS).update({key: users[keyword] for key, keyword in keywords.items()})
        # Counts only grow, so a keyword that is not among these cannot lead the day until it grows again.
        leaders = top(users, _SHORTLIST_SIZE)
        batch.send("rank_keywords", shard_of(day, batch.settings.partitions), "leaders", leaders, day)


def rank_keywords(batch: Batch) -> None:
    shortlists = batch.rows(SHORTLIST)
    if batch.woken:  # ADFLOW_TOP_N may have changed
        for day, shortlist in shortlists.scan():
            _publish(batch, day, shortlist)
    for day, leaders in batch.received("leaders").items():
        before = shortlists.get(day, [])
        shortlist = top(dict(before + leaders), _SHORTLIST_SIZE)
        if shortlist != before:
            shortlists.put(day, shortlist)
            _publish(batch, day, shortlist)


def mark_final(batch: Batch, day: str) -> None:
    if result := batch.rows(TOP_KEYWORDS).get(day):
        batch.rows(TOP_KEYWORDS).put(day, result | {"final": True})


def _publish(batch: Batch, day: str, shortlist: list[list[object]]) -> None:
    result = batch.rows(TOP_KEYWORDS).get(day, {"keywords": [], "final": False})
    keywords = shortlist[: batch.settings.top_n]
    if keywords != result["keywords"] and not result["final"]:
        batch.rows(TOP_KEYWORDS).put(day, result | {"keywords": keywords})
