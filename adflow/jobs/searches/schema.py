"""The fields of a search."""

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
