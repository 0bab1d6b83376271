"""The search job's records, tables and agents.

                       by user           by keyword          by day
topic ─ filter_cities ─▶ find_searchers ─▶ count_searchers ─▶ rank_keywords
"""

from collections import Counter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.frames import by_shard
from adflow.engine.job import Job, Source, agent
from adflow.engine.queries.builtin import expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Days
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Table, join_key, shard_of
from adflow.formats.schema import Field, Schema
from adflow.jobs.searches.searchers import BLOCKS, SEARCHERS, drop_idle_indexes, keep_new
from adflow.lazy import pl
from adflow.settings import Settings

SEARCH = Schema(
    "searches",
    (
        Field("time", "time", aliases=("timestamp", "date")),
        Field("keyword", aliases=("search_keyword", "query"), recurs=True, is_free_text=True),
        Field("user", aliases=("userid", "user_id")),
        Field("city", required=False, recurs=True),
    ),
    prefix="search",
    event="search",
)

KEYWORD_USERS = Table(
    "keyword_users", "2", ("day", "keyword"), "Distinct users.", Retention.OPEN, sharded_by="keyword"
)

SHORTLIST = Table(
    "keyword_shortlist",
    "3",
    ("day",),
    "The leading [keyword, users], in order.",
    Retention.OPEN,
    sharded_by="day",
)
TOP_KEYWORDS = Table(
    "top_keywords",
    "4",
    ("day",),
    "The top [keyword, users] in rank order, and whether the day is final.",
    Retention.HISTORY,
    result=True,
    sharded_by="day",
)

# Frames of `user` and `keyword`. Formats 1 and 2 sent those pairs as items.
SEARCHES: Channel[None] = Channel("find_searchers", "frames")
_SEARCH_PAIRS: Channel[tuple[str, str]] = Channel("find_searchers", "searches")
# An item is a keyword, and how many more users have searched for it.
NEW_USERS: Channel[tuple[str, int]] = Channel("count_searchers", "users")
# An item is [keyword, all its users so far].
LEADERS: Channel[list[Any]] = Channel("rank_keywords", "leaders")

# The largest ADFLOW_TOP_N, so that a new value needs no recount.
_SHORTLIST_SIZE = 100


@agent()
def filter_cities(batch: Batch) -> None:
    """Check each search, and send those from the chosen cities to their user's partition."""
    cities = list(batch.settings.search_cities)
    for day, searches in batch.frames.items():
        passed = searches.filter(pl.col("city").is_in(cities)) if cities else searches
        for shard, part in by_shard(passed["user", "keyword"], passed["user"], batch.settings.partitions):
            batch.send_frame(SEARCHES, shard, None, part, day)


@agent(SEARCHES, _SEARCH_PAIRS, tables=(BLOCKS, SEARCHERS))
def find_searchers(batch: Batch) -> None:
    """Pass on each user's first search of the day for a keyword."""
    for day, items in batch.received(_SEARCH_PAIRS).items():
        _count_new(batch, day, [join_key(*item) for item in items])
    for day, _, searches in batch.received_frames(SEARCHES):
        _count_new(batch, day, (searches["user"] + "\t" + searches["keyword"]).to_list())
    drop_idle_indexes(batch)


def _count_new(batch: Batch, day: str, pairs: list[str]) -> None:
    users = Counter([pair.partition("\t")[2] for pair in keep_new(batch, day, pairs)])
    batch.scatter(NEW_USERS, list(users.items()), by=0, day=day)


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


def top_keywords(view: View, day: str | None) -> dict[str, Any]:
    return view.rows(TOP_KEYWORDS).load([day]) if day else dict(view.rows(TOP_KEYWORDS).scan())


async def keywords(cluster: Cluster, *, day: Days = ()) -> Answer:
    """The days are ordered by the sum of their top keywords' users, descending, and then by date."""
    parts = await cluster.gather(top_keywords, day[0] if len(day) == 1 else None)
    expired = [each for each in await expired_days(cluster, "searches") if each in day or not day]
    days = [
        _describe(each, result)
        for part in parts
        for each, result in part.items()
        if (each in day or not day) and each not in expired
    ]
    return {"days": sorted(days, key=lambda entry: (-entry["total"], entry["day"])), "expired": expired}


def _describe(day: str, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "day": day,
        "total": sum(users for _, users in result["keywords"]),
        "keywords": [{"keyword": keyword, "users": users} for keyword, users in result["keywords"]],
        "final": result["final"],
    }
