"""Adjustments on the driver, each made through its route and told to a recount."""

import csv
from ipaddress import ip_address, ip_network

from adflow.jobs.clicks.adjustments import REQUESTS
from adflow.jobs.clicks.api.shared import ROUTES
from tests.jobs.clicks.judging.generate import ADS, as_toml, random_rules
from tests.jobs.clicks.judging.world import RuledWorld
from tests.jobs.clicks.world import DAY
from tests.recount.adjustments import Books, nets_of, summary
from tests.recount.bills import COLUMNS

_ROUTES = {(route.method, route.path): route for route in ROUTES}
# A filter as a route takes it, and what it asks of a click.
FILTERS = [
    ({}, lambda click: True),
    ({"publisher": ["p", "媒体"]}, lambda click: click.get("publisher") in ("p", "媒体")),
    ({"publisher": ["unknown"]}, lambda click: click.get("publisher", "unknown") == "unknown"),
    ({"user": ["u1", "u2"]}, lambda click: click["user"] in ("u1", "u2")),
    (
        {"ad": ["1", "10"], "province": ["a"]},
        lambda click: click["ad"] in ("1", "10") and click["province"] == "a",
    ),
    ({"advertiser": ["unknown"]}, lambda click: click["advertiser"] == "unknown"),
    ({"click_id": ["9"]}, lambda click: click.get("id") == "9"),
    ({"ip": ["10.0.0.0/24"]}, lambda click: ip_address(click.get("ip", "::1")) in ip_network("10.0.0.0/24")),
]


def random_ads(rng, days):
    """Some ads are left out, and some change on one of the days."""
    rows = []
    for ad in rng.sample(ADS, rng.randint(2, len(ADS))):
        for first_day in [None, *rng.sample(days[1:], rng.randrange(2))]:
            owner = rng.choice([("c1", "Acme"), ("c2", "Acme"), (None, "Bolt"), (None, None)])
            cpc = rng.choice([None, "0", "0.18", "1.8", "1.80", "0.000001", "999999999.999999"])
            rows.append((ad, rng.choice(["old name", "new name", None]), *owner, cpc, first_day))
    return rows


class AdjustedWorld(RuledWorld):
    """It stands in for the worker too, which `on_send` may disturb."""

    def __init__(self, folder, ads, **settings):
        self._ads_file, self._closed_with = folder / "ads.csv", {}
        self._write_ads(ads)
        super().__init__(folder, ads=self._ads_file, **settings)
        self.driver.worker, self.notes = self, {}
        self.books = Books(self.recount, self._closed_with.__getitem__)
        self.on_send = lambda channel: None

    async def send(self, channel, shard, items, day=""):
        self.on_send(channel)
        self.driver.send(channel, shard, items, day)
        if channel == REQUESTS:
            self.driver.settle()

    def apply_ads(self, ads):
        self._write_ads(ads)
        self.restart()
        self.driver.settle()

    def wait(self, duration_ms):
        super().wait(duration_ms)
        self._closed_with |= {day: self.ads for day in self.recount.final if day not in self._closed_with}

    def close_days(self):
        self.wait(4 * DAY)

    async def get(self, path, **query):
        return await _ROUTES["GET", path].answer(self.driver, query)

    async def adjust(self, kind, **body):
        path = "/api/adjustments/" + {"undo": "{number}/undo"}.get(kind, kind)
        return await _ROUTES["POST", path].answer(self.driver, {"reason": "a test"} | body)

    def random_step(self, rng, days):
        """The kind and the request of an adjustment, and a function that tells it to the recount."""
        first, last = sorted(rng.choices(days, k=2))
        period, books = {"from": first, "to": last}, self.books
        numbers = [number for number, *_ in books.adjustments if books.can_undo(number)]
        kind = rng.choice(["credit", "reprice", *["undo"] * bool(numbers)])
        if kind == "undo":
            number = rng.choice(numbers)
            return kind, {"number": number}, lambda: books.undo(number)
        if kind == "reprice":
            self.apply_ads(random_ads(rng, days))
            only = rng.choice([{}, {}, {"ad": ["1", "2"]}, {"advertiser": ["unknown"]}])
            return kind, period | only, lambda: books.reprice(first, last, self.ads, **only)
        only, passes = rng.choice(FILTERS)
        rules = None
        if not only or rng.random() < 0.4:
            drawn = random_rules(rng, days)
            rules = as_toml(drawn | {"r0": drawn["r0"] | {"mode": "enforce"}})
        return kind, period | only | {"rules": rules}, lambda: books.credit(first, last, passes, rules)

    async def check_nets(self, month="2020-08"):
        for level, by in (("day", ("advertiser", "campaign", "ad", "day")), ("publisher", ("publisher",))):
            answer = await self.get("/api/bill", month=month, by=level)
            assert nets_of(answer["bill"], *by) == self.books.nets(*by)
            assert nets_of([answer["total"]]) == self.books.nets()
        listed = (await self.get("/api/adjustments"))["adjustments"]
        assert list(map(summary, listed)) == self.books.adjustments

    def _write_ads(self, ads):
        self.ads = ads
        with self._ads_file.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *ads])
