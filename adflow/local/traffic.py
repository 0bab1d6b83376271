"""Made-up traffic for all four jobs. It follows from the seed and the start time alone."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, tzinfo
from random import Random
from typing import Any

import orjson

AREAS = {
    "华北": {"北京": ["北京"], "天津": ["天津"], "河北": ["石家庄", "唐山"]},
    "华东": {"上海": ["上海"], "江苏": ["南京", "苏州"], "浙江": ["杭州", "宁波"]},
    "华南": {"广东": ["广州", "深圳"], "海南": ["海口"]},
    "西南": {"四川": ["成都", "绵阳"], "重庆": ["重庆"]},
}
_PLACES = [(name, city) for area in AREAS.values() for name, cities in area.items() for city in cities]
_KEYWORDS = ["火锅", "蛋糕", "北京烤鸭", "温泉", "日本料理", "咖啡", "coffee", "烧烤", "电影票", "健身房"]
_ADS, _CATEGORIES, _CELLS = 20, 20, 200
_USERS, _SHOPPERS = 200_000, 500
_CLICKS_PER_S = 15
# A bot reaches the threshold in this time, and clicks on for as long again.
_BOT_RUN_S = 8
# A few at once so that there is something to see, then one a minute.
_FIRST_BOTS_S, _BOT_EVERY_S = (0, 4, 9), 60
_MOST_BOT_CLICKS_PER_S = 5000

# The setting that names the topic, and the record.
Record = tuple[str, bytes]


def _popular(random: Random, count: int) -> int:
    """A number below `count`; low ones come most often."""
    return int(count * random.random() ** 2)


def _json(topic: str, **fields: Any) -> Record:
    return topic, orjson.dumps(fields)


def areas_file() -> str:
    return "".join(f"{province},{area}\n" for area, provinces in AREAS.items() for province in provinces)


class Traffic:
    def __init__(self, seed: int, start_s: int, threshold: int, zone: tzinfo = UTC) -> None:
        self._seed = seed
        self._start_s = start_s
        self._zone = zone
        self._bot_clicks_per_s = min(threshold // _BOT_RUN_S + 1, _MOST_BOT_CLICKS_PER_S)
        self._near_limit = min(threshold, _MOST_BOT_CLICKS_PER_S) * 9 // 10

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
                city=random.choice(_PLACES)[1],
                sex=random.choice(["female", "male"]),
            )

    def day_of(self, time_s: int) -> date:
        return datetime.fromtimestamp(time_s, self._zone).date()

    def resource_file(self, day: date) -> str:
        """Each cell's station on that day. A few cells are missing, so their events wait and get nulls."""
        random = Random(f"{self._seed}:{day}")
        return "".join(f"{cell},{random.randint(5000, 5050)},{day} 00:00:00\n" for cell in range(_CELLS - 2))

    def second(self, time_s: int) -> Iterator[Record]:
        """What happened in that second. Before the start there are no bots."""
        age_s = time_s - self._start_s
        random = Random(f"{self._seed}:{age_s}")
        time_ms = time_s * 1000
        for _ in range(random.randint(_CLICKS_PER_S - 5, _CLICKS_PER_S + 5)):
            place = random.randrange(len(_PLACES))
            # Tastes differ by place, so that the rankings do.
            ad = (_popular(random, _ADS) + place // 3) % _ADS
            yield self._click(time_ms, place, random.randint(1, _USERS), ad)
        yield from self._bots(age_s, time_ms)
        if age_s % 45 == 20 and age_s > 0:
            yield "click_topic", b"a line that is no click"
        keyword, city = _KEYWORDS[_popular(random, len(_KEYWORDS))], random.choice(_PLACES)[1]
        yield _json("search_topic", time=time_ms, keyword=keyword, user=random.randint(1, _USERS), city=city)
        cell, rsrp = random.randrange(_CELLS), random.randint(-120, -70)
        yield "measurement_topic", f"{cell},{rsrp},{time_ms}".encode()
        if age_s % 5 == 0:
            yield from self._session(random, time_s)

    def _bots(self, age_s: int, time_ms: int) -> Iterator[Record]:
        for began_s in range(max(0, age_s - 2 * _BOT_RUN_S + 1), age_s + 1):
            if began_s in _FIRST_BOTS_S or began_s % _BOT_EVERY_S == 0:
                yield from [self._heavy_click(began_s, time_ms)] * self._bot_clicks_per_s
        if age_s > 0 and age_s % _BOT_EVERY_S == 2:
            yield from [self._heavy_click(age_s, time_ms)] * self._near_limit

    def _heavy_click(self, began_s: int, time_ms: int) -> Record:
        # Named by the clock, since an earlier run's bots are still banned.
        user = _USERS + 1 + (self._start_s + began_s) % 700_000
        random = Random(f"{self._seed}:heavy:{began_s}")
        return self._click(time_ms, random.randrange(len(_PLACES)), user, random.randrange(_ADS))

    @staticmethod
    def _click(time_ms: int, place: int, user: int, ad: int) -> Record:
        province, city = _PLACES[place]
        return "click_topic", f"{time_ms},{province},{city},{user},{ad + 1}".encode()

    def _session(self, random: Random, end_s: int) -> Iterator[Record]:
        """A whole visit that ends now."""
        user, time_s = random.randint(1, _SHOPPERS), end_s
        pause_s = random.choice([1, 3, 10, 60, 200])
        for _ in range(1 + _popular(random, 25)):
            category, product = _popular(random, _CATEGORIES) + 1, random.randint(1, 100)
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
