"""The columns of a frame of clicks, and its fields as the rules read them.

Every frame has `time`, in epoch milliseconds, and `user`, `ad`, `province` and `city`. A further field is a
column of text only where the mapping names it: id, ip, agent, publisher, cost and those named x_…. An empty
one is null, and an ip and a cost are in their shortest spelling. A stored click also has its number, `n`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from decimal import Decimal
from functools import lru_cache
from ipaddress import IPv6Network

from adflow.jobs.clicks.verdict import SHARED_ID
from adflow.lazy import np, pl

STANDARD = ("time", "user", "ad", "province", "city")
# This column is not null for a click of which only the minute is known. Its time is the minute's start.
MINUTE_ONLY = "minute_only"
# The province, city or publisher of a click that has none.
UNKNOWN = "unknown"
MICROS = 1_000_000
# An odd number with no pattern in its bits, by which hashes are combined.
MIXER = 0x9E3779B97F4A7C15

_FIRST_FURTHER = ("id", "ip", "agent", "publisher", "cost")


class Fields(dict[str, "pl.Series"]):
    """Each click's value of a field, or null where a rule finds none. Each is worked out once."""

    def __init__(self, clicks: pl.DataFrame) -> None:
        self.clicks = clicks
        self._hashes: dict[str, np.ndarray] = {}

    def __missing__(self, field: str) -> pl.Series:
        if field == "subnet":
            values = _subnets(self["ip"])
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
                self._hashes[field] = (self.clicks if field in self.clicks else self)[field].hash().to_numpy()
            combined = combined * np.uint64(MIXER) + self._hashes[field]
        return combined

    def stored(self, *fields: str) -> pl.DataFrame:
        """These columns as they are. For the clicks that a rule sees, that is what it reads."""
        return pl.DataFrame([self.clicks[f] if f in self.clicks else self[f] for f in dict.fromkeys(fields)])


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


def _subnets(addresses: pl.Series) -> pl.Series:
    distinct = addresses.drop_nulls().unique()
    subnets = pl.Series(map(subnet_of, distinct.to_list()), dtype=pl.String)
    return addresses.replace_strict(distinct, subnets, default=None, return_dtype=pl.String)


def _without(values: pl.Series, is_none: pl.Series) -> pl.Series:
    return values.set(is_none, None) if is_none.any() else values
