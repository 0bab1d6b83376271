"""The demo's clicks, impressions and conversions: honest ones, each pattern that the starting rules or the
threshold catch, and a case of each finding of `adflow suspects`.

All addresses are in the ranges that are set aside for documentation.
"""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

AREAS = {
    "华北": {"北京": ["北京"], "天津": ["天津"], "河北": ["石家庄", "唐山"]},
    "华东": {"上海": ["上海"], "江苏": ["南京", "苏州"], "浙江": ["杭州", "宁波"]},
    "华南": {"广东": ["广州", "深圳"], "海南": ["海口"]},
    "西南": {"四川": ["成都", "绵阳"], "重庆": ["重庆"]},
}
PLACES = [(name, city) for area in AREAS.values() for name, cities in area.items() for city in cities]
USERS = 200_000

_ADS = 20
_CLICKS_PER_S = 15
_PUBLISHERS = [f"{kind}.example" for kind in ("news", "video", "games", "weather", "recipes", "forum")]
_BROWSERS = [
    "Mozilla/5.0 (Linux; Android 14) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130 Mobile Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 18_0 like Mac OS X) AppleWebKit/605.1.15 Version/18.0 Safari/604.1",
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64; rv:132.0) Gecko/20100101 Firefox/132.0",
]
_CRAWLERS = ["Mozilla/5.0 (compatible; Googlebot/2.1)", "Mozilla/5.0 (compatible; bingbot/2.0)"]
# The starting rules list these two.
_BAD_PUBLISHER, _DATA_CENTRE = "example-publisher", "203.0.113."
# A bot reaches the threshold in this time, and clicks on for as long again.
_BOT_RUN_S = 8
# A few at once so that there is something to see, then one a minute.
_FIRST_BOTS_S, _BOT_EVERY_S = (0, 4, 9), 60
_MOST_BOT_CLICKS_PER_S = 5000
_RESENDS = 120
# Each pattern numbers its users from a million of its own, so that a user's first digit tells the pattern.
_BOTS, _CAREFUL_BOTS, _BURSTS, _ROTATING, _CRAWLING, _HOSTED, _BOUGHT = range(10**6, 8 * 10**6, 10**6)
_METRONOME, _RIVAL = 8 * 10**6, 9 * 10**6
_HOSTED_PUBLISHER, _INJECTOR, _POP_UPS = "mirror.example", "toolbar.example", "popups.example"
_IMPRESSIONS_PER_CLICK = 20
_EARLIER_DAYS, _EARLIER_CLICKS = 14, 300


class Click(NamedTuple):
    time: int
    province: str
    city: str
    user: int
    ad: int
    id: str
    ip: str
    agent: str
    publisher: str
    cost: str

    def line(self) -> bytes:
        return "\t".join(map(str, self)).encode()


# The value of ADFLOW_CLICK_FIELDS that reads those lines.
CLICK_FIELDS = ",".join(Click._fields)


def popular(random: Random, count: int) -> int:
    """A number below `count`; low ones come most often."""
    return int(count * random.random() ** 2)


class ClickTraffic:
    """Each pattern is a method that gives its clicks of one second."""

    def __init__(self, seed: int, start_s: int, threshold: int) -> None:
        self._seed = seed
        self._start_s = start_s
        self._bot_clicks_per_s = min(threshold // _BOT_RUN_S + 1, _MOST_BOT_CLICKS_PER_S)
        self._under_threshold = min(threshold - 1, _MOST_BOT_CLICKS_PER_S)

    def second(self, time_s: int) -> list[tuple[str, Click]]:
        """That second's records, each with the name of its pattern."""
        random = Random(f"{self._seed}:clicks:{time_s}")
        patterns = {
            "honest": self._honest,
            "bot": self._bots,
            "careful_bot": self._careful_bot,
            "burst": self._burst,
            "double_click": self._double_click,
            "rotating_ids": self._rotating_ids,
            "crawler": self._crawler,
            "data_centre": self._data_centre,
            "bad_publisher": self._bad_publisher,
            "injected": self._injected,
            "pop_up": self._pop_up,
            "metronome": self._metronome,
            "rival": self._rival,
        }
        found = [(name, click) for name, pattern in patterns.items() for click in pattern(random, time_s)]
        records = [(name, click._replace(id=f"{time_s:x}-{at}")) for at, (name, click) in enumerate(found)]
        # A tracker that gets no answer sends one honest click again and again.
        resends = _RESENDS if (time_s - self._start_s) % 300 == 6 else 0
        return records + [("resend", records[0][1])] * resends

    def earlier_days(self) -> Iterator[tuple[str, Click]]:
        """A little of each day before the start, so that a user who returns every day stands out."""
        for time_s in range(self._start_s - _EARLIER_DAYS * 86_400, self._start_s, 86_400):
            random = Random(f"{self._seed}:earlier:{time_s}")
            yield (
                "rival",
                _click(random, time_s + random.randrange(7200), _RIVAL, 0)._replace(id=f"{time_s:x}-rival"),
            )
            for at in range(_EARLIER_CLICKS):
                click = _click(random, time_s + random.randrange(80_000), random.randint(1, USERS))
                yield "honest", click._replace(id=f"{time_s:x}-earlier{at}")

    def _honest(self, random: Random, time_s: int) -> Iterator[Click]:
        for _ in range(random.randint(_CLICKS_PER_S - 5, _CLICKS_PER_S + 5)):
            yield _click(random, time_s, random.randint(1, USERS))

    def _bots(self, random: Random, time_s: int) -> Iterator[Click]:
        """They pass the daily threshold, and the ban also takes back a click that no rule marks."""
        age_s = time_s - self._start_s
        for began_s in range(max(0, age_s - 2 * _BOT_RUN_S + 1), age_s + 1):
            if began_s in _FIRST_BOTS_S or began_s % _BOT_EVERY_S == 0:
                # Named by the clock, since an earlier run's bots are still banned.
                user = _user(_BOTS, self._start_s + began_s)
                click = _click(Random(f"{self._seed}:bot:{began_s}"), time_s, user)
                yield from [click._replace(publisher=_BAD_PUBLISHER)] * self._bot_clicks_per_s
                if age_s == began_s:
                    yield _click(random, time_s - 120, user)

    def _careful_bot(self, random: Random, time_s: int) -> Iterator[Click]:
        """It stops one click short of the threshold, and takes the next ad two minutes later."""
        if time_s % 120 == 2:
            number, ad = divmod(time_s // 120, _ADS)
            click = _click(random, time_s, _user(_CAREFUL_BOTS, number), ad)
            yield from [click._replace(publisher=_BAD_PUBLISHER)] * self._under_threshold

    def _burst(self, random: Random, time_s: int) -> Iterator[Click]:
        """A user goes through the ads for half a minute, and so repeats none within ten seconds."""
        if time_s % 180 < 30:
            user = _user(_BURSTS, time_s // 180)
            yield _click(random, time_s, user, time_s % _ADS)

    def _double_click(self, random: Random, time_s: int) -> Iterator[Click]:
        """An honest user's finger slips. Only the second click is at fault."""
        if random.random() < 0.2:
            first = _click(random, time_s, random.randint(1, USERS))._replace(time=time_s * 1000)
            yield from (first, first._replace(time=first.time + random.randint(80, 600)))

    def _rotating_ids(self, random: Random, time_s: int) -> Iterator[Click]:
        """One machine takes a new user id for every click."""
        if time_s % 3 == 0:
            yield _click(random, time_s, _user(_ROTATING, time_s))._replace(ip="198.51.100.66")

    def _crawler(self, random: Random, time_s: int) -> Iterator[Click]:
        if random.random() < 0.3:
            yield _click(random, time_s, _user(_CRAWLING, time_s))._replace(agent=random.choice(_CRAWLERS))

    def _data_centre(self, random: Random, time_s: int) -> Iterator[Click]:
        if random.random() < 0.3:
            ip = f"{_DATA_CENTRE}{random.randint(1, 254)}"
            yield _click(random, time_s, _user(_HOSTED, time_s))._replace(ip=ip, publisher=_HOSTED_PUBLISHER)

    def _bad_publisher(self, random: Random, time_s: int) -> Iterator[Click]:
        """Bought clicks, which look honest one by one. Their publisher also sends the bots."""
        if random.random() < 0.5:
            yield _click(random, time_s, _user(_BOUGHT, time_s))._replace(publisher=_BAD_PUBLISHER)

    def _injected(self, random: Random, time_s: int) -> Iterator[Click]:
        """A toolbar clicks for a user who is about to buy anyway."""
        if random.random() < 0.1:
            yield _click(random, time_s, random.randint(1, USERS))._replace(publisher=_INJECTOR)

    def _pop_up(self, random: Random, time_s: int) -> Iterator[Click]:
        """The ad covers the page, so whoever sees it clicks it."""
        if random.random() < 0.2:
            yield _click(random, time_s, random.randint(1, USERS))._replace(publisher=_POP_UPS)

    def _metronome(self, random: Random, time_s: int) -> Iterator[Click]:
        """A script clicks too slowly for any rule, but by the clock."""
        if time_s % 90 == 0:
            yield _click(random, time_s, _METRONOME)

    def _rival(self, random: Random, time_s: int) -> Iterator[Click]:
        """A competitor clicks the same ad every day."""
        if (time_s - self._start_s) % 86_400 == 0:
            yield _click(random, time_s, _RIVAL, 0)


def impressions_of(pattern: str, click: Click) -> list[str]:
    """Bots and pop-ups need only one impression for a click."""
    count = {"bot": 1, "careful_bot": 1, "pop_up": 1, "resend": 0}.get(pattern, _IMPRESSIONS_PER_CLICK)
    return [f"{click.time},{click.ad},{click.publisher}"] * count


def conversions_of(pattern: str, click: Click, random: Random) -> list[str]:
    """Only people buy. The record is sent with its click, so it may lie a little in the future."""
    if random.random() >= {"honest": 0.05, "pop_up": 0.04, "injected": 0.3}.get(pattern, 0):
        return []
    wait_ms = random.randint(1000, 6000) if pattern == "injected" else random.randint(9000, 120_000)
    return [f"{click.time + wait_ms},{click.id}"]


def _user(first: int, number: int) -> int:
    return first + number % 10**6


def _click(random: Random, time_s: int, user: int, ad: int | None = None) -> Click:
    """A click that looks honest. A user keeps their address and browser."""
    place = random.randrange(len(PLACES))
    # Tastes differ by place, so that the rankings do.
    ad = (popular(random, _ADS) + place // 3) % _ADS if ad is None else ad
    # Most have IPv6, since the few IPv4 addresses would all be crowded.
    ip = f"2001:db8:{user >> 16:x}:{user & 0xFFFF:x}::1" if user % 20 else f"192.0.2.{user % 251 + 1}"
    return Click(
        time_s * 1000 + random.randrange(1000),
        *PLACES[place],
        user=user,
        ad=ad + 1,
        id="",
        ip=ip,
        agent=_BROWSERS[user % len(_BROWSERS)],
        publisher=_PUBLISHERS[popular(random, len(_PUBLISHERS))],
        cost=f"0.{10 + 4 * ad}",
    )
