"""The demo's traffic for all four jobs, and its sender. It follows from the seed and the start time alone."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, tzinfo
from pathlib import Path
from random import Random
from typing import Any

import orjson
from aiokafka.errors import KafkaError

from adflow.errors import UserError
from adflow.local.click_traffic import (
    AREAS,
    CLICK_FIELDS,
    PLACES,
    USERS,
    Click,
    ClickTraffic,
    conversions_of,
    impressions_of,
    popular,
)
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_producer
from adflow.settings import Settings
from adflow.supervisor import writing_to

_KEYWORDS = ["火锅", "蛋糕", "北京烤鸭", "温泉", "日本料理", "咖啡", "coffee", "烧烤", "电影票", "健身房"]
_CATEGORIES, _CELLS, _SHOPPERS = 20, 200, 500

# The setting that names the topic, and the record.
Record = tuple[str, bytes]

# The ads have no prices, since each of the demo's clicks has its own cost.
_CAMPAIGNS = {
    ("Acme Outdoor", "Trail"): ["Trail shoes", "Rain coats", "Day packs"],
    ("Acme Outdoor", "Camp"): ["Dome tents", "Camp stoves"],
    ("Borealis Travel", "Winter"): ["Ski weeks", "Hot springs", "Ice festival"],
    ("Borealis Travel", "Cities"): ["Night trains", "City breaks"],
    ("Cedar Kitchen", "Delivery"): ["Hot pot kits", "Lunch boxes", "Fresh noodles"],
    ("Cedar Kitchen", "Bakery"): ["Moon cakes", "Cold brew"],
    ("Delta Audio", "Launch"): ["Ear buds", "Sound bars", "Turntables"],
    ("Delta Audio", "Outlet"): ["Speakers", "Radios"],
}

# A first run sends this much of the past too, so that the trend has a shape from the start.
_PAST_S = 3600
_MOST_S_AT_ONCE = 300
# The only settings of the user's that apply: the others could refuse the demo's records.
_KEPT = {"app_id", "api_token", "ban_threshold", "cache_mb", "log_format", "partitions", "timezone", "top_n"}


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


def ads_file() -> str:
    """The ads are numbered from 1, as in the clicks."""
    rows = [(name, campaign, owner) for (owner, campaign), names in _CAMPAIGNS.items() for name in names]
    lines = [",".join((str(ad), *row)) for ad, row in enumerate(rows, 1)]
    return "\n".join(["ad,name,campaign,advertiser", *lines, ""])


def demo_settings(settings: Settings, folder: Path) -> Settings:
    """Also lays out the files that they name."""
    areas, ads, resources = folder / "areas.csv", folder / "ads.csv", folder / "resources"
    with writing_to(folder):
        resources.mkdir(exist_ok=True)
        areas.write_text(areas_file(), encoding="utf-8")
        ads.write_text(ads_file(), encoding="utf-8")
    undone = {name: Settings.model_fields[name].default for name in settings.model_fields_set - _KEPT}
    own = {
        "areas": areas,
        "ads": ads,
        "resource_dir": resources,
        "join_wait": 30,
        "click_fields": CLICK_FIELDS,
        "impression_topic": "ad-impressions",
        "conversion_topic": "ad-conversions",
    }
    return settings.model_copy(update=undone | own)


@contextmanager
def feeding(settings: Settings, seed: int) -> Iterator[Callable[[], None]]:
    """Feed from a thread. Gives a function that raises what the thread has failed with."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, _feed(settings, seed, stop))
        try:
            yield lambda: running.result() if running.done() else None
        finally:
            stop.set()


async def _feed(settings: Settings, seed: int, stop: threading.Event) -> None:
    folder = settings.resource_dir
    assert folder
    start_s = int(time.time())
    traffic = Traffic(seed, start_s, settings.ban_threshold, settings.zone)
    next_s = start_s if any(folder.iterdir()) else start_s - _PAST_S
    async with connected(settings, new_producer(settings, linger_ms=20)) as producer:
        await _send(producer, settings, traffic.profiles())
        if next_s < start_s:
            await _send(producer, settings, traffic.earlier_days())
        while not stop.is_set():
            # After the machine has slept, the missed hours stay empty.
            next_s = max(next_s, int(time.time()) - 2 * _PAST_S)
            due = range(next_s, int(time.time()) + 1)[:_MOST_S_AT_ONCE]
            for day in set(map(traffic.day_of, due)):
                if not (file := folder / f"cells-{day}.csv").exists():
                    file.write_text(traffic.resource_file(day))
            await _send(producer, settings, (record for time_s in due for record in traffic.second(time_s)))
            next_s += len(due)
            await asyncio.sleep(0 if due else 0.1)


async def _send(producer: Any, settings: Settings, records: Iterable[Record]) -> None:
    try:
        async with asyncio.timeout(2 * REQUEST_TIMEOUT_S):
            sent = [await producer.send(getattr(settings, topic), value) for topic, value in records]
            await asyncio.gather(*sent)
    except (KafkaError, TimeoutError) as error:
        raise UserError(f"Kafka did not take the demo's traffic ({error!r}); start the demo again") from None
