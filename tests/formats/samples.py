"""Schemas with every kind of field, and short ways to parse with them."""

from adflow.formats.records import Layout
from adflow.formats.schema import Field, Schema
from adflow.settings import Settings

NOW = 1_700_000_000_000
# 2020-08-15 09:30:00 UTC
T = 1_597_483_800_000

CLICKS = Schema(
    "clicks",
    (
        Field("time", "time", aliases=("timestamp",)),
        Field("province", required=False, default="unknown"),
        Field("city", required=False, default="unknown"),
        Field("user", aliases=("userid", "user_id")),
        Field("ad", aliases=("advid", "adid", "ad_id")),
    ),
    prefix="click",
    event="click",
)
EVENTS = Schema(
    "events",
    (Field("key"), Field("level", "number", required=False), Field("time", "time", required=False)),
    prefix="measurement",
)
NOTES = Schema("notes", (Field("key"), Field("value", "value"), Field("text", "text", required=False)))
ORDERS = Schema(
    "orders",
    (
        Field("user"),
        Field("time", "time"),
        Field("keyword", required=False),
        Field("bought", "ids", required=False),
        Field("paid", "ids", required=False),
        Field("age", "number", required=False),
    ),
    separators="\x01\t_;,",
    missing=frozenset({"null", "\\N", "-1"}),
)


def parse(value, schema=CLICKS, timestamp=-1, **settings):
    """A record's row, or the reason that it was rejected."""
    value = value.encode() if isinstance(value, str) else value
    chunk = Layout(schema, Settings(**settings)).parse("topic", 0, [0], [value], NOW, [timestamp])
    return chunk.rows[0] if chunk.rows else chunk.rejects[0][1]
