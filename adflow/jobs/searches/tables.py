"""The search job's tables."""

from adflow.engine.state.table import Retention, Table

# On the shard of the user, so that a popular keyword is spread over all of them.
SEARCHERS = Table(
    "searchers",
    "1",
    ("day", "user", "keyword"),
    "1 once the user is counted.",
    Retention.OPEN,
    sharded_by="user",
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
