"""A click as the agents hold it, and its fields as the rules read them."""

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from ipaddress import IPv6Network
from operator import itemgetter
from typing import Final, cast

from adflow.formats.schema import Row
from adflow.jobs.clicks.verdict import is_shared

# The further fields that the mapping names: id, ip, agent, publisher, cost and those named x_…. Each is
# text with no control character, or None if it is empty. An ip and a cost are in their shortest spelling.
Extras = Mapping[str, str | None]
Click = tuple[int, str, str, str, str, Extras | None]
TIME: Final = 0
PROVINCE: Final = 1
CITY: Final = 2
USER: Final = 3
AD: Final = 4
EXTRAS: Final = 5

# The province, city or publisher of a click that has none.
UNKNOWN = "unknown"
MICROS = 1_000_000

_PLACES = {"province": PROVINCE, "city": CITY}
_INVERTED = bytes(reversed(range(256)))
_FIRST_EXTRAS = ("id", "ip", "agent", "publisher", "cost")


def as_clicks(rows: Sequence[Row]) -> list[Click]:
    """A row has its extras only if the mapping names some."""
    return cast("list[Click]", [(*row, None) if len(row) == EXTRAS else row for row in rows])


def column(clicks: Sequence[Click], field: str) -> list[str | None]:
    """Each click's value of the field, or None where it is empty."""
    if field == "ad":
        return list(map(itemgetter(AD), clicks))
    if field in _PLACES:
        return [None if place == UNKNOWN else place for place in map(itemgetter(_PLACES[field]), clicks)]
    if field == "user":
        return [None if is_shared(user) else user for user in map(itemgetter(USER), clicks)]
    if field == "subnet":
        return [ip and subnet_of(ip) for ip in column(clicks, "ip")]
    return [extras.get(field) if extras else None for extras in map(itemgetter(EXTRAS), clicks)]


def id_of(click: Click) -> str | None:
    """The id by which copies of the click are known. One that many clicks share, such as a macro, is none."""
    extras = click[EXTRAS]
    id_ = extras.get("id") if extras else None
    return id_ if id_ and not is_shared(id_) else None


def further_fields(clicks: Sequence[Click]) -> set[str]:
    return set[str]().union(*filter(None, map(itemgetter(EXTRAS), clicks)))


def in_field_order(names: Collection[str]) -> list[str]:
    """Further fields, with the user's own last."""
    return [name for name in _FIRST_EXTRAS if name in names] + sorted(set(names) - set(_FIRST_EXTRAS))


def subnet_of(ip: str) -> str:
    if ":" in ip:
        return str(IPv6Network((ip, 64), strict=False))
    return ip.rpartition(".")[0] + ".0/24"


def order_key(click: Click) -> str:
    """The earlier of two clicks has the lesser key. Clicks that are equal in every field have the same."""
    time_ms, province, city, user, ad, extras = click
    key = f"{time_ms:014}\t{user}\t{ad}\t{province}\t{city}"
    if not extras:
        return key
    parts = [key, *[extras.get(name) or "" for name in _FIRST_EXTRAS]]
    # Clicks may differ in which of the user's own fields they have. One that lacks a field is as one where it
    # is empty, so it is the earlier. Hence the names sort backwards.
    parts += [
        f"{backwards(name)}\t{value}"
        for name in sorted(extras.keys() - _FIRST_EXTRAS)
        if (value := extras[name])
    ]
    return "\t".join(parts).rstrip("\t")


def backwards(text: str) -> str:
    """Text that sorts in the opposite order."""
    return text.encode().translate(_INVERTED).hex() + "~"


@lru_cache(maxsize=1 << 14)
def to_micros(amount: str) -> int:
    """An exact decimal of up to six places, in millionths."""
    return int(Decimal(amount) * MICROS)
