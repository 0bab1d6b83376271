"""Random rules and clicks, drawn from so few values that ties and edges are common."""

import json

from tests.jobs.clicks.world import HOUR, MINUTE, user_named

USERS = 12
# Some are two spellings of one value, and some have one order as text and another as numbers.
LOGGED_IPS = ("10.0.0.9:443", "[2001:db8::1]:80", "10.0.0.10, 192.0.2.1", "0.0.0.0", "::")
FURTHER = {
    "id": [None, None, "9", "10", "a", "{click_id}"],
    "ip": [
        *(None, "no address", "10.0.0.9", "10.0.0.10", "::ffff:10.0.0.9", "10.0.1.9", "192.0.2.1"),
        *("2001:db8::1", "2001:DB8:0::1", "2001:db8::a:1", "2001:db8:0:1::1"),
        *LOGGED_IPS,
    ],
    "agent": [None, "Mozilla/5.0 (X11)", "Mozilla/5.0 (iPhone)", "Googlebot/2.1", "curl/8.4.0"],
    "publisher": [None, "p", "p 1", "p1", "P", "媒体", "unknown"],
    "cost": [None, "0", "0.5", "0.50", "9", "10", "0.000001", "999999999.999999"],
    "x_b": [None, "top", "side"],
    "x_a": [None, "z", "é"],
}
PROVINCES = ["北京", "a", "a b", "unknown"]
CITIES = ["东", "unknown"]
ADS = ["1", "2", "10", "广告"]
TESTS = [
    ("agent.known_bot", True),
    ("agent.known_bot", False),
    ("agent.matches", "iPhone|^curl"),
    ("agent.missing", True),
    ("ip.in_ranges", ["10.0.0.0/24", "2001:db8::/64"]),
    ("ip.in_ranges", ["10.0.0.10", "192.0.2.0/24", "10.0.1.8/31"]),
    ("ip.in", ["::ffff:10.0.0.10", "2001:DB8::1"]),
    ("ip.missing", False),
    ("subnet.in", ["10.0.0.0/24", "2001:db8:0:1::/64"]),
    ("publisher.in", ["p", "媒体"]),
    ("publisher.in", ["unknown"]),
    ("publisher.missing", True),
    ("user.in", ["u1", "u2", "u3", "u4"]),
    ("user.matches", "[01]"),
    ("user.missing", True),
    ("ad.in", ["1", "10"]),
    ("province.missing", True),
    ("province.in", ["a", "unknown"]),
    ("city.matches", "known"),
    ("cost.in", ["0.500", "10"]),
    ("id.missing", True),
    ("x_b.in", ["top"]),
]
KEYS = [
    *(["user"], ["user"], ["user", "ad"], ["ad", "user"], ["ip", "user"], ["user", "x_b"]),
    *(["ip"], ["ip"], ["subnet"], ["publisher"], ["ad"], ["ip", "ad"], ["province", "x_a"], ["agent", "id"]),
    *(["city"], ["user", "province"]),
]
_GAPS_MS = [0, 0, 0, 1, 499, 500, 501, 9999, 10_000, 10_001, MINUTE, 5 * MINUTE, HOUR - 1, HOUR]


def as_toml(rules):
    """`rules` gives each rule's lines as a dict, by the rule's name."""
    lines = []
    for name, rule in rules.items():
        lines.append(f"[rules.{name}]")
        for key, value in rule.items():
            lines.append(
                f"{key} = {value if key in ('from', 'to') else json.dumps(value, ensure_ascii=False)}"
            )
    return "\n".join(lines) + "\n"


def random_rule(rng, days):
    kind = rng.choice(["match", "repeat", "repeat", "limit", "limit", "limit"])
    rule = {"kind": kind, "mode": rng.choice(["enforce", "enforce", "shadow"])}
    for section, count in (("where", rng.choice([0, 0, 0, 1])), ("unless", rng.choice([0, 0, 0, 1, 2]))):
        count += kind == "match" and section == "where"
        rule |= {f"{section}.{test}": argument for test, argument in rng.sample(TESTS, count)}
    for edge, day in zip(("from", "to"), sorted(rng.choices(days, k=2)), strict=True):
        if rng.random() < 0.1:
            rule[edge] = day
    if kind != "match":
        rule["by"] = rng.choice(KEYS)
    if kind == "repeat":
        rule["within"] = rng.choice(["1ms", "500ms", "10s", "10s", "5m", "1h", "12h"])
    if kind == "limit":
        rule["over"] = rng.choice([1, 1, 2, 3, 5, 9, 30])
        rule["per"] = rng.choice(["500ms", "10s", "1m", "1h", "90m", "12h", "day", "day"])
        rule["void"] = rng.choice(["window", "excess", "ban" if "user" in rule["by"] else "window"])
        if rule["void"] != "excess" and rng.random() < 0.4:
            rule["distinct"] = rng.choice(
                [f for f in ("user", "ad", "ip", "subnet", "city") if f not in rule["by"]]
            )
    return rule


def random_rules(rng, days):
    return {f"r{number}": random_rule(rng, days) for number in range(rng.randint(1, 5))}


def changed_rules(rng, rules, days):
    """The rules after one or two edits of the sorts that an analyst makes."""
    rules = dict(rules)
    for edit in rng.choices(
        ["put", "remove", "mode", "order", "rename"], [5, 2, 3, 1, 1], k=rng.randint(1, 2)
    ):
        name = f"r{rng.randrange(6)}" if edit == "put" or not rules else rng.choice(list(rules))
        if edit == "put" or not rules:
            rules[name] = random_rule(rng, days)
        elif edit == "remove":
            del rules[name]
        elif edit == "mode":
            rules[name] = rules[name] | {"mode": "shadow" if rules[name]["mode"] == "enforce" else "enforce"}
        elif edit == "order":
            rules = dict(rng.sample(list(rules.items()), len(rules)))
        else:
            rules[f"r{rng.randrange(6)}"] = rules.pop(name)
    return rules


def random_clicks(rng, size, first_ms, last_ms):
    """Chains in which each click differs from the one before in a few fields, or in none."""
    made = []
    while len(made) < size:
        start = rng.randint(first_ms, last_ms)
        time_ms = max(first_ms, start - start % rng.choice([1, MINUTE, HOUR]) - rng.choice([0, 1, 10_000]))
        fields = {name: rng.choice(values) for name, values in _VALUES.items()}
        for _ in range(rng.choice([1, 1, 2, 3, 6, 15])):
            made.append(_row(time_ms, fields))
            time_ms = min(last_ms, time_ms + rng.choice(_GAPS_MS))
            changed = rng.sample(list(_VALUES), rng.choice([0, 1, 1, 2, 4]))
            fields |= {name: rng.choice(_VALUES[name]) for name in changed}
    return made


def hot_clicks(rng, size, first_ms, span_ms, **shared):
    """Random clicks that all have the `shared` fields."""
    made = []
    for number in range(size):
        fields = {name: rng.choice(values) for name, values in _VALUES.items()}
        fields["user"] = user_named(rng.randrange(size))
        made.append(_row(first_ms + rng.randrange(span_ms), fields | {"id": f"h{number}"} | shared))
    return made + rng.choices(made, k=size // 10)


def retries(rng, rows):
    """Each row again: as it was, or from another address or place, or stamped a little earlier or later."""
    made = []
    for time_ms, province, city, user, ad, further in rows:
        fields = {"province": province, "city": city, "user": user, "ad": ad, **further}
        for name in rng.sample(["ip", "city", "cost", "x_a"], rng.choice([0, 0, 1, 2])):
            fields[name] = rng.choice(_VALUES[name])
        made.append(_row(time_ms + rng.choice([0, 0, 0, -1, 1, -MINUTE]), fields))
    return made


def _row(time_ms, fields):
    own = [fields[name] for name in ("province", "city", "user", "ad")]
    return time_ms, *own, {name: fields.get(name) for name in FURTHER}


_VALUES = {
    "province": PROVINCES,
    "city": CITIES,
    "user": list(map(user_named, range(USERS))),
    "ad": ADS,
} | FURTHER
