"""What a rule marks, the slow and obvious way. It imports nothing of adflow.

A click is a dict without its empty fields. A rule is its table in the file, as `tomllib` reads it.
"""

import re
import tomllib
from collections import defaultdict
from datetime import datetime
from decimal import Decimal
from functools import cache
from ipaddress import ip_address, ip_network
from itertools import pairwise
from string import ascii_letters, digits, hexdigits

_ORDER = ("user", "ad", "province", "city", "id", "ip", "agent", "publisher", "cost")
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


def read_rules(text, lists):
    """name -> rule, in the file's order. `lists` has the items of each file that the text names."""
    rules = tomllib.loads(text).get("rules", {})
    for rule in rules.values():
        for tests in (*rule.get("where", {}).values(), *rule.get("unless", {}).values()):
            for test in tests.keys() & {"in", "in_ranges"}:
                tests[test] = lists[tests[test]] if isinstance(tests[test], str) else tests[test]
    return rules


@cache
def stands_for_many(id_):
    if id_ in ("-", "unknown", "0" * 32, "00000000-0000-0000-0000-000000000000"):
        return True
    for start, end in (("{{", "}}"), ("${", "}"), ("{", "}"), ("[", "]"), ("__", "__")):
        if id_.startswith(start) and id_.endswith(end):
            name = id_[len(start) : -len(end)]
            letters = set(name) - set(digits + "_.:- ")
            # With no letters but A to F it is a GUID or an address.
            return letters <= set(ascii_letters) and not letters <= set(hexdigits)
    return False


def series_of(click):
    """What a click shares with its copies, or None if it can have none."""
    if "id" in click and not stands_for_many(click["id"]):
        return click["id"], click["user"], click["ad"]
    return None


def resent(clicks):
    """The positions of the later copies, among all of one day's clicks in order."""
    firsts = {}
    for position, click in enumerate(clicks):
        firsts.setdefault(series_of(click), position)
    return {p for p, click in enumerate(clicks) if series_of(click) and firsts[series_of(click)] != p}


def canonical(field, value):
    """The one text of a value, which is "" if it counts as empty."""
    text = "" if value is None else str(value).strip()
    if field == "ip":
        return _address(text)
    if field == "cost" and text:
        return f"{Decimal(text).normalize():f}"
    return text[:1000] if field == "agent" else text


def in_order(clicks):
    """The earliest first."""
    own = sorted({field for click in clicks for field in click if field.startswith("x_")})
    return sorted(clicks, key=lambda click: (click["time_ms"], *(click.get(f, "") for f in (*_ORDER, *own))))


def marked_by(rule, clicks, zone):
    """The positions of the clicks that a rule marks, among all of one day's clicks in order."""
    groups = defaultdict(list)
    for position, click in enumerate(clicks):
        if _sees(rule, click):
            key = [_value(click, field) for field in rule.get("by", [])]
            groups[*key, _window(rule, click, zone)].append(position)
    return {position for group in groups.values() for position in _marked_in(group, rule, clicks)}


def _marked_in(group, rule, clicks):
    if rule["kind"] == "match":
        return group
    if rule["kind"] == "repeat":
        within = _milliseconds(rule["within"])
        return [b for a, b in pairwise(group) if clicks[b]["time_ms"] - clicks[a]["time_ms"] <= within]
    if rule.get("void") == "excess":
        return group[rule["over"] :]
    counted = {_value(clicks[p], rule["distinct"]) for p in group} if "distinct" in rule else group
    return group if len(counted) > rule["over"] else []


def _window(rule, click, zone):
    if rule.get("per", "day") == "day":
        return 0
    start_ms = int(datetime.fromisoformat(click["day"]).replace(tzinfo=zone).timestamp()) * 1000
    return (click["time_ms"] - start_ms) // _milliseconds(rule["per"])


def _sees(rule, click):
    needed = [*rule.get("by", []), *([rule["distinct"]] if "distinct" in rule else [])]
    return (
        str(rule.get("from", "0000")) <= click["day"] <= str(rule.get("to", "9999"))
        and all(_value(click, field) for field in needed)
        and all(_results(rule.get("where", {}), click))
        and not any(_results(rule.get("unless", {}), click))
    )


def _results(section, click):
    for field, tests in section.items():
        for test, argument in tests.items():
            yield _passes(field, _value(click, field), test, argument)


def _passes(field, value, test, argument):
    if test == "missing":
        return (not value) == argument
    if not value:
        return test == "in" and field in ("province", "city", "publisher") and "unknown" in argument
    if test == "in":
        return any(value == canonical(field, item) for item in argument)
    if test == "in_ranges":
        return any(_is_in_range(value, item) for item in argument)
    if test == "matches":
        return re.search(argument, value) is not None
    assert test == "known_bot", test
    return _is_known_bot(value) == argument


def _value(click, field):
    if field == "user" and stands_for_many(click["user"]):
        return ""
    if field in ("province", "city") and click[field] == "unknown":
        return ""
    if field == "subnet" and "ip" in click:
        return _subnet(click["ip"])
    return click.get(field, "")


@cache
def _address(text):
    first = text.partition(",")[0].strip()
    if first.startswith("["):
        first = first[1:].partition("]")[0]
    elif first.count(":") == 1:
        first = first.partition(":")[0]
    try:
        address = ip_address(first)
    except ValueError:
        return ""
    address = getattr(address, "ipv4_mapped", None) or address
    return "" if address.is_unspecified else str(address)


@cache
def _subnet(ip):
    return str(ip_network(f"{ip}/{64 if ':' in ip else 24}", strict=False))


@cache
def _is_in_range(ip, network):
    return ip_address(ip) in ip_network(network, strict=False)


@cache
def _is_known_bot(agent):
    from crawleruseragents import is_crawler

    return is_crawler(agent)


def _milliseconds(length):
    number, unit = re.fullmatch(r"(\d+)(ms|s|m|h)", length).groups()
    return int(number) * _UNIT_MS[unit]
