"""The fields of an action and of a user's profile."""

from adflow.formats.schema import Field, Schema

# The Spark jobs' data has -1 for no id, and "null" for no text, even in a keyword.
_NO_ID = frozenset({"-1"})

ACTION = Schema(
    "actions",
    (
        Field("date", required=False),
        Field("user_id"),
        Field("session_id"),
        Field("page_id", required=False),
        Field("action_time", "time"),
        Field("search_keyword", required=False, is_free_text=True),
        Field("click_category_id", required=False),
        Field("click_product_id", required=False),
        Field("order_category_ids", "ids", required=False),
        Field("order_product_ids", "ids", required=False),
        Field("pay_category_ids", "ids", required=False),
        Field("pay_product_ids", "ids", required=False),
        Field("city_id", required=False),
    ),
    prefix="action",
    # "_" comes before the comma, which an action's lists of ids are full of.
    separators="\t\x01_,; ",
    missing=_NO_ID,
    nulls=frozenset({"null", "NA"}),
)
PROFILE = Schema(
    "users",
    (
        Field("user_id"),
        Field("username", required=False),
        Field("name", required=False),
        Field("age", "number", required=False),
        Field("professional", required=False),
        Field("city", required=False),
        Field("sex", required=False),
    ),
    prefix="user",
    separators="\t\x01,;_ ",
    missing=_NO_ID,
)
