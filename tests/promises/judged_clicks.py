"""What release 2 stores beyond release 1: rules, resends, prices and kept clicks. No adflow is imported."""

import json

from tests.chaos.comparisons import every_row
from tests.chaos.verdicts import as_listed, expected_clicks, in_bills, in_single_clicks

FIELDS = "id=id,ip=ip,publisher=publisher,cost=cost"
RULES = """
[rules.double_click]
kind = "repeat"
by = ["user", "ad"]
within = "10s"

[rules.crowded_ip]
kind = "limit"
by = ["ip"]
distinct = "user"
over = 2
per = "day"

[rules.odd_publisher]
kind = "match"
where.publisher.in = ["odd"]
mode = "shadow"

[rules.spread]
kind = "limit"
by = ["user"]
where.publisher.in = ["farm"]
over = 3
per = "day"
void = "ban"
"""
ADS = [
    ("1", "Boots", "Autumn", "Acme", "0.40", None),
    ("2", "Tea", "Always", "茶庄", "1.250001", None),
    ("3", "Unpriced", "Autumn", "Acme", None, None),
]


def click(time_ms, user, ad, **further):
    return json.dumps({"time": time_ms, "province": "河北", "city": "保定", "user": user, "ad": ad} | further)


def earlier_clicks(time_ms, name):
    """A day's clicks that break each rule, or come one click short of it. Each user starts with `name`."""
    return [
        *[click(time_ms, f"{name}-resender", "1", id="a", cost="0.07")] * 3,
        # So many that release 2 keeps their ids apart from the newest clicks.
        *(click(time_ms - n, f"{name}-busy", "3", id=f"b{n}") for n in range(20)),
        *(click(time_ms, f"{name}-crowd{n}", "2", ip="192.0.2.1") for n in range(3)),
        *(click(time_ms, f"{name}-pair{n}", "2", ip="2001:db8::1", cost="2.5") for n in range(2)),
        *(click(time_ms, f"{name}-farmer", ad, publisher="farm") for ad in "1234"),
        *(click(time_ms, f"{name}-grower", ad, publisher="farm") for ad in "123"),
        *(click(time_ms - ms, f"{name}-twice", "1", publisher="odd") for ms in (0, 9000, 30_000)),
    ]


def later_clicks(time_ms, name):
    """Each one's verdict, or what it takes back, depends on what `earlier_clicks` left in the state."""
    return [
        click(time_ms, f"{name}-resender", "1", id="a", cost="0.07"),
        click(time_ms - 3, f"{name}-busy", "3", id="b3"),
        click(time_ms, f"{name}-pair2", "2", ip="2001:db8::1"),
        click(time_ms, f"{name}-grower", "4", publisher="farm"),
        click(time_ms - 35_000, f"{name}-twice", "1"),
    ]


def in_verdicts_and_bills(app, worker, recount):
    """Comparisons for `differences`: each day's clicks, the rules' figures, and the bills."""
    for day in recount.final:
        listed = every_row(worker, "/api/clicks", "clicks", day=day)
        yield f"clicks of {day}", as_listed(listed), expected_clicks(recount, [day])
    yield from in_single_clicks(app, worker, recount)
    yield from in_bills(app, worker, recount, ADS)
