"""Made-up traffic for all four jobs. It follows from the seed and the start time alone."""

from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, tzinfo
from random import Random
from typing import Any

import orjson

from adflow.local.click_traffic import (
    AREAS,
    PLACES,
    USERS,
    Click,
    ClickTraffic,
    conversions_of,
    impressions_of,
    popular,
)

_KEYWORDS = ["火锅", "蛋糕", "北京烤鸭", "温泉", "日本料理", "咖啡", "coffee", "烧烤", "电影票", "健身房"]
_CATEGORIES, _CELLS, _SHOPPERS = 20, 200, 500

# The setting that names the topic, and the record.
Record = tuple[str, bytes]


def _json(topic: str, **fields: Any) -> Record:
    return topic, orjson.dumps(fields)


def _with_events(clicks: Iterable[tuple[str, Click]], random: Random) -> Iterator[Record]:
    """Impressions are many, so one value has up to a thousand, a line each."""
    impressions: list[str] = []
    for pattern, click in clicks:
        yield "click_topic", click.line()
        yield from (("conversion_topic", line.encode()) for line in conversions_of(pattern, click, random))
        impressions += impressions_of(pattern, click)
    for at in range(0, len(impressions), 1000):
        yield "impression_topic", "\n".join(impressions[at : at + 1000]).encode()


def areas_file() -> str:
    return "".join(f"{province},{area}\n" for area, provinces in AREAS.items() for province in provinces)


class Traffic:
    def __init__(self, seed: int, start_s: int, threshold: int, zone: tzinfo = UTC) -> None:
        self._seed = seed
        self._start_s = start_s
        self._zone = zone
        self._clicks = ClickTraffic(seed, start_s, threshold)

    def profiles(self) -> Iterator[Record]:
        random = Random(self._seed)
        for user in range(1, _SHOPPERS + 1):
            yield _json(
                "user_topic",
                user_id=user,
                username=f"user{user}",
                name=f"name{user}",
                age=random.randint(16, 65),
                professional=random.choice(["student", "teacher", "engineer", "clerk", "driver"]),
                city=random.choice(PLACES)[1],
                sex=random.choice(["female", "male"]),
            )

    def earlier_days(self) -> Iterator[Record]:
        return _with_events(self._clicks.earlier_days(), Random(self._seed))

    def day_of(self, time_s: int) -> date:
        return datetime.fromtimestamp(time_s, self._zone).date()

    def resource_file(self, day: date) -> str:
        """Each cell's station on that day. A few cells are missing, so their events wait and get nulls."""
        random = Random(f"{self._seed}:{day}")
        return "".join(f"{cell},{random.randint(5000, 5050)},{day} 00:00:00\n" for cell in range(_CELLS - 2))

    def second(self, time_s: int) -> Iterator[Record]:
        """What happened in that second. Before the start nobody passes the threshold."""
        age_s = time_s - self._start_s
        random = Random(f"{self._seed}:{age_s}")
        time_ms = time_s * 1000
        yield from _with_events(self._clicks.second(time_s), random)
        if age_s % 45 == 20 and age_s > 0:
            yield "click_topic", b"a line that is no click"
        keyword, city = _KEYWORDS[popular(random, len(_KEYWORDS))], random.choice(PLACES)[1]
        yield _json("search_topic", time=time_ms, keyword=keyword, user=random.randint(1, USERS), city=city)
        cell, rsrp = random.randrange(_CELLS), random.randint(-120, -70)
        yield "measurement_topic", f"{cell},{rsrp},{time_ms}".encode()
        if age_s % 5 == 0:
            yield from self._session(random, time_s)

    def _session(self, random: Random, end_s: int) -> Iterator[Record]:
        """A whole visit that ends now."""
        user, time_s = random.randint(1, _SHOPPERS), end_s
        pause_s = random.choice([1, 3, 10, 60, 200])
        for _ in range(1 + popular(random, 25)):
            category, product = popular(random, _CATEGORIES) + 1, random.randint(1, 100)
            deeds: list[dict[str, Any]] = [
                {"search_keyword": random.choice(_KEYWORDS)},
                {"click_category_id": category, "click_product_id": product},
                {"order_category_ids": str(category), "order_product_ids": str(product)},
                {"pay_category_ids": str(category), "pay_product_ids": str(product)},
            ]
            yield _json(
                "action_topic",
                user_id=user,
                session_id=f"{end_s:x}",
                page_id=random.randint(1, 10),
                action_time=time_s * 1000,
                **random.choices(deeds, [3, 10, 2, 1])[0],
            )
            time_s -= random.randint(0, pause_s)
