"""Seeded clicks, as lines of `milliseconds,province,city,user,ad`."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate
from random import Random

START_MS = 1_790_000_000_000
SPAN_MS = 2 * 3_600_000

_ADS = 1000
_CITIES = 340
_USERS = 1_000_000
_BOTS = 50
_FIRST_BOT = 9_000_000
# Odd, so that multiplying by it shuffles the numbers below 2**32 without repeating one.
_SCATTER = 2_654_435_761
_PLACES = [f"省{city // 10},市{city}" for city in range(_CITIES)]


def mixed(count: int, seed: int = 1) -> Iterator[str]:
    """A million users, the lower ids busier, and one click in a hundred from a bot."""
    random = Random(seed)
    for time_ms, ad in _moments(random, count):
        if random.random() < 0.01:
            yield _bot_click(random, time_ms, _FIRST_BOT + random.randrange(_BOTS), ad)
        else:
            yield _line(time_ms, int(random.random() ** 1.5 * _USERS) + 1, ad)


def strangers(count: int, seed: int = 1) -> Iterator[str]:
    """Every click is another user's, and so another user-ad pair: the most state that clicks can make."""
    for number, (time_ms, ad) in enumerate(_moments(Random(seed), count)):
        yield _line(time_ms, number * _SCATTER % 2**32, ad)


def lone_bot(count: int, seed: int = 1) -> Iterator[str]:
    """Every click is the same bot's."""
    random = Random(seed)
    for time_ms, ad in _moments(random, count):
        yield _bot_click(random, time_ms, _FIRST_BOT, ad)


def as_json(line: str) -> str:
    time_ms, *ids = line.split(",")
    click = dict(zip(("time", "province", "city", "user", "ad"), (int(time_ms), *ids), strict=True))
    return json.dumps(click, ensure_ascii=False, separators=(",", ":"))


def with_calendar_time(line: str) -> str:
    time_ms, rest = line.split(",", 1)
    return f"{datetime.fromtimestamp(int(time_ms) // 1000, UTC):%Y-%m-%d %H:%M:%S},{rest}"


def _moments(random: Random, count: int) -> Iterator[tuple[int, int]]:
    """Evenly spaced times, each with an ad. Ad n is drawn 1/n as often as ad 1."""
    ads = range(1, _ADS + 1)
    drawn = random.choices(ads, cum_weights=list(accumulate(1 / ad for ad in ads)), k=count)
    return ((START_MS + number * SPAN_MS // count, ad) for number, ad in enumerate(drawn))


def _bot_click(random: Random, time_ms: int, bot: int, stray_ad: int) -> str:
    return _line(time_ms, bot, stray_ad if random.random() < 0.1 else 1 + bot % 20)


def _line(time_ms: int, user: int, ad: int) -> str:
    return f"{time_ms},{_PLACES[user * _SCATTER % _CITIES]},{user},{ad}"
