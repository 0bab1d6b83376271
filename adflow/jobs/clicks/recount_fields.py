"""A click's fields and a rule's tests, row by row. `verify` shares no code for these with the agents."""

from collections.abc import Callable, Mapping
from ipaddress import ip_network
from typing import Final

from adflow.formats.schema import Row
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.rules.model import FieldTest, Rule
from adflow.jobs.clicks.rules.patterns import finder
from adflow.jobs.clicks.rules.ranges import membership
from adflow.jobs.clicks.verdict import is_shared

# Time, province, city, user and ad, and any further fields.
Click = tuple[int, str, str, str, str, Mapping[str, str | None] | None]
TIME: Final = 0
USER: Final = 3
AD: Final = 4


def as_click(row: Row) -> Click:
    return row[0], row[1], row[2], row[3], row[4], row[5] if row[5:] else None


def value_of(click: Click, field: str) -> str | None:
    """None where a rule finds no value."""
    _, province, city, user, ad, further = click
    if field in ("province", "city"):
        place = province if field == "province" else city
        return None if place == UNKNOWN else place
    if field == "user":
        return None if is_shared(user) else user
    if field == "subnet":
        ip = value_of(click, "ip")
        return ip and str(ip_network((ip, 64 if ":" in ip else 24), strict=False))
    return ad if field == "ad" else (further or {}).get(field)


def selector(rule: Rule) -> Callable[[Click], bool]:
    """Whether a click passes the rule's `where` and `unless`."""
    where = [(test.field, _compile(test)) for test in rule.where]
    unless = [(test.field, _compile(test)) for test in rule.unless]
    return lambda click: (
        all(passes(value_of(click, field)) for field, passes in where)
        and not any(passes(value_of(click, field)) for field, passes in unless)
    )


def _compile(test: FieldTest) -> Callable[[str | None], bool]:
    field, kind, argument = test
    if kind == "missing":
        return lambda value: (value is None) == argument
    if kind == "in":
        listed, empty = set(argument), UNKNOWN if field in ("province", "city", "publisher") else None
        return lambda value: (value or empty) in listed
    if kind == "known_bot":
        is_bot = finder(argument["patterns"])
        return lambda value: value is not None and is_bot(value) == argument["is_bot"]
    passes = membership(argument) if kind == "in_ranges" else finder(argument)
    return lambda value: value is not None and passes(value)
