"""The fields of a search."""

from adflow.formats.schema import Field, Schema

SEARCH = Schema(
    "searches",
    (
        Field("time", "time", aliases=("timestamp", "date")),
        Field("keyword", aliases=("search_keyword", "query"), is_free_text=True),
        Field("user", aliases=("userid", "user_id")),
        Field("city", required=False),
    ),
    prefix="search",
    event="search",
)
