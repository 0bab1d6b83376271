"""The fields of an action and of a user's profile."""

from adflow.formats.schema import Field, Schema

_MISSING = frozenset({"null", "NULL", "\\N", "-1"})

ACTION = Schema(
    "actions",
    (
        Field("date", required=False),
        Field("user_id"),
        Field("session_id"),
        Field("page_id", required=False),
        Field("action_time", "time"),
        Field("search_keyword", required=False),
        Field("click_category_id", required=False),
        Field("click_product_id", required=False),
        Field("order_category_ids", "ids", required=False),
        Field("order_product_ids", "ids", required=False),
        Field("pay_category_ids", "ids", required=False),
        Field("pay_product_ids", "ids", required=False),
        Field("city_id", required=False),
    ),
    # "_" comes before the comma, which an action's lists of ids are full of.
    separators="\t\x01_,; ",
    missing=_MISSING,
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
    separators="\t\x01,;_ ",
    missing=_MISSING,
)
