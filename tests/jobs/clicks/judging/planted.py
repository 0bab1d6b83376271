"""Known kinds of fraud, and honest traffic that comes as near to each rule as is allowed.

Each pattern yields (time, user, ad, further fields, the reason that the click must get).
"""

from itertools import count

SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000
ALL_ZERO_ID = "00000000-0000-0000-0000-000000000000"
RULES = {
    "crawlers": {"kind": "match", "where.agent.known_bot": True},
    "data_centres": {
        "kind": "match",
        "where.ip.in_ranges": ["192.0.0.0/16", "2001:db8:dc::/48"],
        "unless.ip.in_ranges": ["192.0.2.0/24"],
    },
    "bad_publisher": {"kind": "match", "where.publisher.in": ["pub666"]},
    "double_click": {"kind": "repeat", "by": ["user", "ad"], "within": "10s"},
    "burst": {"kind": "limit", "by": ["user"], "over": 20, "per": "1m"},
    "spread": {"kind": "limit", "by": ["user"], "over": 300, "per": "day", "void": "ban"},
    "crowded_ip": {"kind": "limit", "by": ["ip"], "distinct": "user", "over": 50, "per": "1h"},
}
BROWSER = "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 Chrome/120.0.0.0 Safari/537.36"
_CRAWLERS = [
    "Mozilla/5.0 (compatible; bingbot/2.0; +http://www.bing.com/bingbot.htm)",
    "python-requests/2.31.0",
]


class Planter:
    """Every user and id is new. A pattern lies in the two hours from the whole hour that it is given."""

    def __init__(self, rng):
        self._rng = rng
        self._numbers = count(1)
        self.honest = [self.visitors, self.eager_user, self.office, self.opted_out, self.resent_click]
        self.fraud = [
            *(self.careful_bot, self.rotating_ids, self.burst, self.double_clicks),
            *(self.crawlers, self.data_centres, self.bad_publisher),
        ]

    def visitors(self, hour_ms):
        for _ in range(60):
            yield from self._visit(hour_ms, None)
        yield from self._visit(hour_ms, None, ip=f"192.0.2.{self._rng.randrange(256)}")

    def eager_user(self, hour_ms):
        """They make 300 clicks, 20 a minute, and come back to an ad after 10.001 s."""
        user = self._user()
        for number in range(300):
            minute, place = divmod(number, 20)
            time_ms = hour_ms + minute * MINUTE + place % 10 + place // 10 * 10_001
            yield self._click(time_ms, user, place % 10, None)

    def office(self, hour_ms):
        """One address has 50 users in each of two hours."""
        ip = self._ip()
        for number in range(100):
            yield self._click(hour_ms + number * 72 * SECOND, self._user() | {"ip": ip}, 1, None)

    def opted_out(self, hour_ms):
        for number in range(110):
            yield self._click(hour_ms + number, self._user() | {"user": ALL_ZERO_ID}, 1, None)

    def resent_click(self, hour_ms):
        yield from [*self._visit(hour_ms, None)] * 120

    def careful_bot(self, hour_ms):
        """It stays at 99 clicks an ad, and 4 a minute."""
        user = self._user()
        for number in range(4 * 99):
            yield self._click(hour_ms + number * 15 * SECOND, user, number % 4, "spread")

    def rotating_ids(self, hour_ms):
        ip = self._ip()
        for _ in range(self._rng.choice([51, 80])):
            yield from self._visit(hour_ms, "crowded_ip", ip=self._rng.choice([ip, f"::ffff:{ip}"]))

    def burst(self, hour_ms):
        user, minute_ms = self._user(), hour_ms + self._rng.randrange(60) * MINUTE
        for ad in range(self._rng.choice([21, 40])):
            yield self._click(minute_ms + self._rng.randrange(MINUTE), user, ad, "burst")

    def double_clicks(self, hour_ms):
        for gap_ms in (1, 200, 3000, 10_000):
            user, time_ms = self._user(), hour_ms + self._rng.randrange(HOUR)
            yield self._click(time_ms, user, 2, None)
            yield self._click(time_ms + gap_ms, user, 2, "double_click")

    def crawlers(self, hour_ms):
        for agent in _CRAWLERS * 8:
            yield from self._visit(hour_ms, "crawlers", agent=agent)

    def data_centres(self, hour_ms):
        for ip in ("192.0.0.0", "192.0.1.255", "192.0.3.0", "192.0.255.255", "2001:db8:dc:1::7"):
            yield from self._visit(hour_ms, "data_centres", ip=ip)

    def bad_publisher(self, hour_ms):
        for _ in range(25):
            yield from self._visit(hour_ms, "bad_publisher", publisher="pub666")

    def _visit(self, hour_ms, reason, **fields):
        yield self._click(
            hour_ms + self._rng.randrange(HOUR), self._user() | fields, self._rng.randrange(12), reason
        )

    def _user(self):
        publisher = f"pub{self._rng.randrange(5)}"
        return {"user": f"v{next(self._numbers)}", "ip": self._ip(), "agent": BROWSER, "publisher": publisher}

    def _ip(self):
        return "10." + ".".join(map(str, next(self._numbers).to_bytes(3)))

    def _click(self, time_ms, who, ad, reason):
        further = who | {"id": f"c{next(self._numbers)}", "cost": f"0.{self._rng.randrange(1, 100):02}"}
        return time_ms, further.pop("user"), str(ad), further, reason
