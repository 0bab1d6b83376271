"""The fields of a click."""

from adflow.formats.schema import Field, Schema

CLICK = Schema(
    "clicks",
    (
        Field("time", "time", aliases=("timestamp",)),
        Field("province", required=False, default="unknown", recurs=True),
        Field("city", required=False, default="unknown", recurs=True),
        Field("user", aliases=("userid", "user_id")),
        Field("ad", aliases=("advid", "adid", "ad_id"), recurs=True),
    ),
    prefix="click",
    event="click",
    further=(
        Field("id", required=False, aliases=("click_id",)),
        Field("ip", "address", required=False),
        Field("agent", "note", required=False, recurs=True),
        Field("publisher", required=False, recurs=True),
        Field("cost", "amount", required=False),
    ),
)
