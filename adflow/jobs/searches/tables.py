"""The search job's record and tables."""

from adflow.engine.table import Keep, Table
from adflow.formats.schema import Field, Schema

SEARCH = Schema(
    "searches",
    (
        Field("time", "time", aliases=("timestamp", "date")),
        Field("keyword", aliases=("search_keyword", "query")),
        Field("user", aliases=("userid", "user_id")),
        Field("city", required=False),
    ),
    setting="search_fields",
)

# On the shard of the user, so that a popular keyword is spread over all of them.
SEARCHERS = Table("searchers", "1", ("day", "user", "keyword"), "1 once the user is counted.", Keep.OPEN)

# On the shard of the keyword.
KEYWORD_USERS = Table("keyword_users", "2", ("day", "keyword"), "Distinct users.", Keep.OPEN)

# On the shard of the day.
SHORTLIST = Table("keyword_shortlist", "3", ("day",), "The leading [keyword, users], in order.", Keep.OPEN)
TOP_KEYWORDS = Table(
    "top_keywords",
    "4",
    ("day",),
    "The top [keyword, users] in rank order, and whether the day is final.",
    Keep.HISTORY,
    result=True,
)
