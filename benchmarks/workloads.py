"""Seeded clicks, each workload as a query for DuckDB, and the rules that they are judged by."""

import json
from typing import Any

START_MS = 1_790_000_000_000
SPAN_MS = 2 * 3_600_000
BILL_DAYS = 31
BILL_MONTH = "2026-08"
NETWORKS = 1 << 16

FIELDS = ("time", "province", "city", "user", "ad")
FURTHER_FIELDS = ("id", "ip", "agent", "publisher", "cost")

# Each rule by name, with its keys as in a rules file.
Rules = dict[str, dict[str, Any]]


def repeat(by: str, seconds: int) -> dict[str, Any]:
    return {"kind": "repeat", "by": by.split(), "within": f"{seconds}s"}


def limit(by: str, over: int, minutes: int, **more: str) -> dict[str, Any]:
    return {"kind": "limit", "by": by.split(), "over": over, "per": f"{minutes}m", **more}


_CRAWLERS = {"crawlers": {"kind": "match", "where.agent.known_bot": True}}
TWO_RULES = {"repeat": repeat("user ad", 10), "burst": limit("user", 20, 1)}
FIVE_RULES = {
    **_CRAWLERS,
    **TWO_RULES,
    "crowded_ip": limit("ip", 50, 60, distinct="user"),
    "busy_publisher": limit("publisher", 1000, 1, mode="shadow"),
}
# What `what-if` tries. Every figure differs, so that the marks in force are of no use to it.
EDITED_RULES = {
    **_CRAWLERS,
    "repeat": repeat("user ad", 30),
    "burst": limit("user", 6, 5),
    "crowded_ip": limit("ip", 40, 30, distinct="user"),
    "busy_publisher": limit("publisher", 3000, 2, mode="shadow"),
}


def _fifty_rules() -> Rules:
    rules = dict(FIVE_RULES)
    for by in ("user", "ip", "user ad", "ip ad", "user publisher"):
        name = by.replace(" ", "_")
        for seconds in (1, 5, 60):
            rules[f"{name}_{seconds}s"] = repeat(by, seconds)
        for minutes in (2, 10, 30, 120):
            rules[f"{name}_{minutes}m"] = limit(by, 10 + minutes, minutes)
        for field in ("agent", "city"):
            rules[f"{name}_{field}s"] = limit(by, 5, 60, distinct=field)
    return rules


FIFTY_RULES = _fifty_rules()

_BILL_START_MS, _DAY_MS = 1_785_542_400_000, 86_400_000
# Odd, so that multiplying by it shuffles the numbers below 2**32 without repeating one.
_SCATTER = 2_654_435_761
_STRANGER = f"n * {_SCATTER} % 4294967296"
# Ad n is drawn about 1/n as often as ad 1.
_AD = "round(0.5 * 2001 ** draw(n, 0))::INT"
_BOT_AD = f"if(person >= 9000000 AND person < 9000050 AND draw(n, 1) >= 0.1, 1 + person % 20, {_AD})"
# One user in a hundred is behind one of ten shared addresses.
_IP = """if(person % 100 = 7, '192.0.2.' || person // 100 % 10,
    concat_ws('.', 10, person // 65536 % 256, person // 256 % 256, person % 256))"""


def rules_file(rules: Rules) -> str:
    lines = []
    for name, rule in rules.items():
        lines.append(f"[rules.{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in rule.items()]
    return "\n".join(lines)


def draw_macro(seed: int) -> str:
    """`draw(n, k)` is click n's k-th random number, from 0 to 1."""
    return f"CREATE MACRO draw(n, k) AS hash(n * 8 + k + {seed << 40}) / 2 ** 64"


def mixed(count: int, time: str = "") -> str:
    """A million users, the lower ids busier, and one click in a hundred from one of 50 bots."""
    user = "if(draw(n, 2) < 0.01, 9000000 + floor(draw(n, 3) * 50), 1 + floor(draw(n, 3) ** 1.5 * 1000000))"
    return _clicks(count, user, _BOT_AD, time=time)


def thirty_days(count: int) -> str:
    return mixed(count, f"{_BILL_START_MS} + n * {30 * _DAY_MS} // {count}")


def last_day(count: int) -> str:
    """The day after those thirty."""
    return mixed(count, f"{_BILL_START_MS + 30 * _DAY_MS} + n * {_DAY_MS} // {count}")


def placed_by_address(count: int) -> str:
    """Each user has an address, and each network of 16 addresses a place."""
    address = "concat_ws('.', 10, host // 65536, host // 256 % 256, host % 256)"
    return f"""SELECT n, time, user, ad, {address} AS ip,
            '省' || host // 16 % 340 // 10 AS province, '市' || host // 16 % 340 AS city
        FROM (SELECT *, user::BIGINT % {16 * NETWORKS} AS host FROM ({mixed(count)}))"""


def strangers(count: int) -> str:
    """Every click is another user's, and so another user-ad pair: the most state that clicks can make."""
    return _clicks(count, _STRANGER, _AD)


def lone_bot(count: int) -> str:
    """Every click is the same bot's."""
    return _clicks(count, "9000000", _BOT_AD)


def lone_ip(count: int) -> str:
    """Every click is another user's, from the same address."""
    return _clicks(count, _STRANGER, _AD, ip="'192.0.2.1'")


def month(count: int) -> str:
    """Each ad has one click on each day."""
    ads = count // BILL_DAYS
    time = f"{_BILL_START_MS} + n // {ads} * 86400000 + n % {ads}"
    return _clicks(count, "n", f"1 + n % {ads}", time=time)


def _clicks(count: int, user: str, ad: str, ip: str = _IP, time: str = "") -> str:
    return f"""
        SELECT n, {time or f"{START_MS} + n * {SPAN_MS} // {count}"} AS time,
            '省' || place // 10 AS province, '市' || place AS city, person::TEXT AS user, ({ad})::TEXT AS ad,
            'c' || n AS id, {ip} AS ip,
            if(draw(n, 4) < 0.005, 'Mozilla/5.0 (compatible; Googlebot/2.1)',
                'Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/' || 100 + person % 40) AS agent,
            'pub' || if(draw(n, 5) < 0.5, 0, 1 + floor(draw(n, 6) * 200)::INT) AS publisher,
            '0.' || 10 + n % 90 AS cost
        FROM (SELECT n, ({user})::BIGINT AS person, (person::HUGEINT * {_SCATTER} % 340)::INT AS place
            FROM range({count}) AS numbers(n))"""
