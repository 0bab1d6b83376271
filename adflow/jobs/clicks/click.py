"""The fields of a click, an impression and a conversion, and a frame of clicks as the rules read it.

Every frame has `time`, in epoch milliseconds, and `user`, `ad`, `province` and `city`. A further field is a
column of text only where the mapping names it: id, ip, agent, publisher, cost and those named x_…. An empty
one is null, and an ip and a cost are in their shortest spelling. A stored click also has its number, `n`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from ipaddress import IPv6Network

from adflow.engine.frames import take_rows
from adflow.formats.mapping import Mapping as FieldMapping
from adflow.formats.schema import Field, Schema
from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.lazy import np, pl
from adflow.settings import Settings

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

IMPRESSION = Schema(
    "impressions",
    (
        Field("time", "time", aliases=("timestamp",)),
        Field("ad", aliases=("advid", "adid", "ad_id"), recurs=True),
        Field("publisher", required=False, default="unknown", recurs=True, missing=frozenset("-")),
    ),
    prefix="impression",
    event="impression",
)

CONVERSION = Schema(
    "conversions",
    (Field("time", "time", aliases=("timestamp",)), Field("click", aliases=("click_id",))),
    prefix="conversion",
    event="conversion",
)

STANDARD = ("time", "user", "ad", "province", "city")
# This column is not null for a click of which only the minute is known. Its time is the minute's start.
MINUTE_ONLY = "minute_only"
# The province, city or publisher of a click that has none.
UNKNOWN = "unknown"
MICROS = 1_000_000
# An odd number with no pattern in its bits, by which hashes are combined.
MIXER = 0x9E3779B97F4A7C15

_FIRST_FURTHER = ("id", "ip", "agent", "publisher", "cost")


def mapped_fields(settings: Settings) -> set[str]:
    return {field.name for field in FieldMapping(CLICK, settings).fields}


class Fields(dict[str, "pl.Series"]):
    """Each click's value of a field, or null where a rule finds none. Each is worked out once."""

    def __init__(self, clicks: pl.DataFrame) -> None:
        self.clicks = clicks
        self._hashes: dict[str, np.ndarray] = {}

    def __missing__(self, field: str) -> pl.Series:
        if field == "subnet":
            values = subnets_of(self["ip"])
        elif field not in self.clicks:
            values = pl.repeat(None, len(self.clicks), dtype=pl.String, eager=True)
        elif field == "user":
            values = _without(self.clicks[field], self.clicks[field].str.contains(SHARED_ID))
        elif field in ("province", "city"):
            values = _without(self.clicks[field], self.clicks[field] == UNKNOWN)
        else:
            values = self.clicks[field]
        return self.setdefault(field, values.alias(field))

    def hash_of(self, fields: Iterable[str]) -> np.ndarray:
        """A hash of each click's values, only for use in memory: it changes with Polars' version."""
        combined = np.zeros(len(self.clicks), np.uint64)
        for field in fields:
            if field not in self._hashes:
                self._hashes[field] = hashes_of((self.clicks if field in self.clicks else self)[field])
            combined = combined * np.uint64(MIXER) + self._hashes[field]
        return combined

    def stored(self, *fields: str) -> pl.DataFrame:
        """These columns as they are. For the clicks that a rule sees, that is what it reads."""
        return pl.DataFrame([self.clicks[f] if f in self.clicks else self[f] for f in dict.fromkeys(fields)])


# A call that goes through an expression, as `select`, `drop`, `filter`, `gather` and `hash` do, takes a tenth
# of a millisecond however few the rows are. These four do the same work in a tenth of that.


def pick(frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """These columns, of which there must be some. One that the frame lacks is text, and null."""
    picked = []
    for name in dict.fromkeys(columns):
        if name in frame:
            picked.append(frame.get_column(name))
        else:
            picked.append(pl.Series(name, [None], pl.String).new_from_index(0, len(frame)))
    return picked[0].to_frame().hstack(picked[1:])


def where(frame: pl.DataFrame, is_wanted: np.ndarray) -> pl.DataFrame:
    return frame if is_wanted.all() else take_rows(frame, np.flatnonzero(is_wanted))


def spread(name: str, values: Sequence[str | int], which: np.ndarray) -> pl.Series:
    """A column that has, for each index in `which`, that one of the values."""
    return pl.Series(name, values)[pl.Series(which.astype(np.uint32))]


def hashes_of(values: pl.Series) -> np.ndarray:
    return values.to_frame().hash_rows().to_numpy()


def columns_for(fields: Iterable[str]) -> list[str]:
    """The stored columns from which these fields are read."""
    return list(dict.fromkeys("ip" if field == "subnet" else field for field in fields))


def further_fields(columns: Collection[str]) -> list[str]:
    """The further fields among the columns, with the user's own last."""
    return [name for name in _FIRST_FURTHER if name in columns] + sorted(c for c in columns if c[:2] == "x_")


def in_order(clicks: pl.DataFrame) -> pl.DataFrame:
    """The earliest click first: by time, and then by each field as text. Of equal ones, the first to come."""
    columns = [name for name in STANDARD if name in clicks] + further_fields(clicks.columns)
    return clicks.sort(*columns, "n")


def subnet_of(ip: str) -> str:
    if ":" in ip:
        return str(IPv6Network((ip, 64), strict=False))
    return ip.rpartition(".")[0] + ".0/24"


@lru_cache(maxsize=1 << 14)
def to_micros(amount: str) -> int:
    """An exact decimal of up to six places, in millionths."""
    return int(Decimal(amount) * MICROS)


def in_micros(amounts: pl.Expr) -> pl.Expr:
    """As `to_micros`, for a column. A sum of these may need 128 bits."""
    return amounts.str.to_decimal(scale=6).to_physical().cast(pl.Int64)


def as_money_texts(micros: pl.Expr) -> pl.Expr:
    """As `bills.as_money`, for a column in which no amount is negative."""
    part = (micros % MICROS).cast(pl.Int32).cast(pl.String).str.zfill(6).str.strip_chars_end("0")
    return pl.concat_str(micros // MICROS, part.str.pad_end(2, "0"), separator=".")


def subnets_of(addresses: pl.Series) -> pl.Series:
    """As `subnet_of`, for a column."""
    subnets = addresses.str.strip_chars_end("0123456789") + "0/24"
    distinct = addresses.filter(addresses.str.contains(":", literal=True)).unique()
    if distinct.is_empty():
        return subnets
    # The first four groups are written out, or end in a "::" that reaches the fifth. Few are neither.
    written = distinct.str.extract(r"^((?:\w+:){4})")
    heads = written.fill_null(distinct.str.extract(r"^((?:\w+:){1,3}):(?:\w+:){0,3}\w*$"))
    networks = heads.str.replace(r"(:0)*:$", "::/64")
    rest = networks.is_null().arg_true()
    networks = networks.scatter(rest, [subnet_of(ip) for ip in distinct.gather(rest)])
    return addresses.replace_strict(distinct, networks, default=None).fill_null(subnets)


def _without(values: pl.Series, is_none: pl.Series) -> pl.Series:
    return values.set(is_none, None) if is_none.any() else values
