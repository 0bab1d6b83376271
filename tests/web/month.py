"""A month of clicks with every field, resends, two offenders, rules, and an ads file whose prices change."""

import json
from random import Random

from tests.recount import bills
from tests.recount.clicks import Recount
from tests.support import until_equal
from tests.web.traffic import AREAS, MARKUP, THRESHOLD, ZONE, at

DAYS = ["2020-08-01", "2020-08-14", "2020-08-15", "2020-08-31"]
# Its clicks are on no bill of August.
DAY_BEFORE = "2020-07-31"
FIELDS = "id=id,ip=ip,publisher=publisher,cost=cost"
# `FORGIVEN` passes the threshold by less than `BOT` does.
BOT, FORGIVEN = "<b>bot</b>", "eager"

# As floats, the amounts of the ads 5 and 6 are equal. Ad 7 has no price, and ad 8 no row.
ADS = [
    ("1", "Spring shoes", "spring", "Acme", "0.4", None),
    ("1", "Summer shoes", "spring", "Acme", "0.55", "2020-08-15"),
    ("2", MARKUP, "spring", "Acme", "0.000001", None),
    ("3", "=Rain coats", "autumn", "Acme", "1.2", None),
    ("3", "=Rain coats", "autumn", "Borealis", "1.25", "2020-08-31"),
    ("4", None, None, "Borealis", "0.07", None),
    ("5", "A yacht", "dear", "Borealis", "999999999.999998", None),
    ("6", "A jet", "dear", "Borealis", "999999999.999998", None),
    ("7", "Samples", "autumn", "Borealis", None, None),
    *((str(ad), f"Offer {ad}", "tail", "Acme", f"0.{ad}", None) for ad in range(100, 220)),
]

RULES = """\
[rules.double_click]
kind = "repeat"
by = ["user", "ad"]
within = "10s"

[rules.bad_publisher]
kind = "match"
where.publisher.in = ["pub666"]

[rules.hosting]
kind = "match"
where.ip.in_ranges = ["203.0.113.0/24"]
mode = "shadow"
"""


def _records():
    random = Random(1)

    def click(time_ms, user, ad, **further):
        return {"time": time_ms, "province": "河北", "city": "唐山", "user": user, "ad": str(ad), **further}

    for day in [DAY_BEFORE, *DAYS]:
        for number in range(250):
            record = click(
                at(day) + random.randrange(86_000_000),
                f"u{random.randrange(150)}",
                random.choice([1, 1, 2, 3, 4, 7, 8]),
                id=f"{day}-{number}",
                ip=f"{random.choice(['192.0.2', '192.0.2', '203.0.113'])}.{random.randint(1, 15)}",
                publisher=random.choice(["news", "news", "news", "games", MARKUP, "pub666", None]),
                cost=random.choice([None, None, None, "0.125", "0.3"]),
            )
            yield from [record] * random.choice([1, 1, 1, 1, 3])
            if number % 10 == 0:
                yield record | {"time": record["time"] + 900, "id": f"{record['id']}b"}
    noon_ms = at("2020-08-15 12:00")
    yield from (click(noon_ms + 20_000 * n, BOT, 1) for n in range(THRESHOLD * 2))
    yield from (click(noon_ms + 20_000 * n, FORGIVEN, 3) for n in range(THRESHOLD + 1))
    yield from (click(noon_ms, f"rich{n}", ad) for n in range(99) for ad in (5, 6))
    yield from (click(noon_ms, "richest", 5), click(noon_ms, "richest", 6, cost="999999999.999999"))
    yield from (click(at("2020-08-14 12:00"), f"reader{ad}", ad) for ad in range(100, 220))


class Month:
    """An app with a worker that has read the month, and its recount."""

    def __init__(self, make_app, folder, more=(), **settings):
        self.ads, self.file, self.rules = (folder / name for name in ("ads.csv", "clicks.json", "rules.toml"))
        lines = [json.dumps(record) for record in [*_records(), *more]]
        for path, text in ((self.ads, bills.as_csv(ADS)), (self.file, "\n".join(lines)), (self.rules, RULES)):
            path.write_text(text, "utf-8")
        own = {"timezone": ZONE, "ban_threshold": THRESHOLD, "click_fields": FIELDS, "ads": self.ads}
        self.app = make_app(**{"jobs": "clicks"} | own | settings)
        self.app.send_lines("click", lines)
        self.worker = self.app.worker()
        self.worker.post("/api/rules", {"text": RULES, "reason": "the first"})
        self.recount = (
            Recount(THRESHOLD, ZONE, AREAS if "areas" in settings else None).add(lines).apply(RULES)
        )
        self.rejected = 0
        self.settle()

    def settle(self):
        until_equal(lambda: self.worker.get("/api/ledger")["ledger"], self.recount.ledger(self.rejected))

    def bill(self, by=("advertiser", "campaign", "ad", "name"), days=DAYS):
        return bills.bill(self.recount.verdicts(days), lambda _: ADS, by)

    def clicks(self, days, rule=None, **equal):
        """As `comparable` gives them."""
        listed = [
            click | {"valid": not reason, "reason": reason, "marked_by": marks}
            for click, marks, reason in self.recount.marks(days)
            if rule is None or rule in marks
        ]
        return comparable(c for c in listed if all(c.get(name) == value for name, value in equal.items()))


def comparable(clicks):
    """Clicks in one order, without their empty fields and their terms."""
    terms = ("price", "credited", "billed", "name", "campaign", "advertiser")
    kept = (
        {key: value for key, value in click.items() if value is not None and key not in terms}
        for click in clicks
    )
    return sorted(json.dumps(click, sort_keys=True) for click in kept)
