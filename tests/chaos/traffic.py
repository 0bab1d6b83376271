"""Seeded records for all four jobs, with impressions and conversions, sent at a steady rate from a thread.

The steady stream falls in the last hours of today, which stays open. Each call of `send_past_day` brings one
more day of long ago, which closes a few seconds later.
"""

import asyncio
import json
import math
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from itertools import count, islice
from random import Random
from zoneinfo import ZoneInfo

from aiokafka import AIOKafkaProducer

from tests.chaos.events import events_of
from tests.jobs.clicks.judging.planted import BROWSER, HOUR, Planter
from tests.jobs.enrichment.workload import measurements, resource_files
from tests.jobs.searches.workload import searches
from tests.jobs.sessions.generate import actions, profiles
from tests.support import until

# Clicks with this province and ad go to every partition, so any output tells whether it has come that far.
BEACON = "beacon"
CLICK_PARTITIONS = 5
BAD_CLICK = "not a click"
CLICK_FIELDS = ",".join(f"{name}={name}" for name in ("id", "ip", "agent", "publisher", "cost", "x_slot"))
_TICK_S = 0.1
_HURRIED_A_TICK = 500
# A resend is a copy of one of the last so many clicks.
_RESENT_FROM = 5000
_SPAN_MS = 3 * 3_600_000
_DAY_MS = 86_400_000
_PLACES = ("河北,石家庄", "河北,保定", "广东,深圳", "北京,北京", "a_b,c")
_ADS = 12
_ENDLESS = 10**9


def midday_zone():
    """A zone where it is now about noon, so that no run meets a midnight."""
    return f"Etc/GMT{time.gmtime().tm_hour - 12:+d}"


def click_record(time_ms, place, user, ad, **further):
    """`place` is a province and a city, with a comma between them."""
    province, city = place.split(",")
    fields = {"time": time_ms, "province": province, "city": city, "user": str(user), "ad": str(ad)}
    return json.dumps(fields | further)


class Traffic:
    def __init__(self, app, seed, rate):
        self._app = app
        self._random = Random(seed)
        self._events_random = Random(f"{seed} events")
        self._clicks_a_tick = round(rate * _TICK_S)
        self._now_ms = int(time.time()) // 600 * 600_000
        start_ms, days = self._now_ms - _SPAN_MS, _SPAN_MS / _DAY_MS
        self.files = resource_files(seed, 100, start_ms, files=2, days=days, keys=100, step_s=600)
        self.profiles = profiles(seed)
        self._streams = {
            "search": searches(seed, _ENDLESS, start_ms, days=days, users=100_000, keywords=20),
            "measurement": measurements(seed, _ENDLESS, start_ms, days=days, keys=110),
            "action": (
                action
                for action in actions(seed, _ENDLESS, start_ms=start_ms, hours=2)
                if action.time_ms < self._now_ms
            ),
        }
        self._clicks = self._mixed_clicks(Random(f"{seed} steady"))
        # What was handed to Kafka, by kind. At a pause, Kafka has confirmed all of it. The
        # conversions are among the impressions.
        self.sent = {kind: [] for kind in ("click", "impression", *self._streams)}
        # How many of those clicks are bad, resends or removed, and how many came before the last clear.
        self.uncounted = self.cleared = 0
        self._counted = set()
        self._beacons = 0
        self._unsent_beacons = deque()
        # The names of the days of long ago, from the latest back.
        self.past_days = []
        self._past_clicks = self._cleared_clicks = 0
        self._hurried = deque()
        self._wanted = threading.Event()
        self._resting = threading.Event()
        self._ended = False

    @property
    def clicks_of_today(self):
        """Since the last clear."""
        return len(self.sent["click"]) - self._past_clicks - self._cleared_clicks

    @contextmanager
    def flowing(self):
        self._app.send("user", [profile.line() for profile in self.profiles])
        self._wanted.set()
        with ThreadPoolExecutor(1) as pool:
            self._sending = pool.submit(asyncio.run, self._send())
            try:
                yield
            finally:
                self._ended = True

    @contextmanager
    def paused(self):
        self._resting.clear()
        self._wanted.clear()
        until(lambda: self.check() or self._resting.is_set(), what="Kafka to confirm the input")
        yield
        self._wanted.set()

    def check(self):
        """Raise what the sender has died of."""
        if self._sending.done():
            self._sending.result()

    def send_beacons(self):
        """Gives the number sent so far. They go with the next tick."""
        for partition in list(range(CLICK_PARTITIONS)) * 2:
            self._beacons += 1
            line = click_record(self._now_ms, f"{BEACON},{BEACON}", f"b{self._beacons}", BEACON)
            self._unsent_beacons.append(("click", line, partition))
        return self._beacons

    def hurry(self, clicks):
        """Send at least so many more clicks of the steady stream with the next few ticks."""
        self._hurried += [_HURRIED_A_TICK] * math.ceil(clicks / _HURRIED_A_TICK)

    def send_past_day(self):
        """In one piece to one partition, so that none of it can come after the day's deadline."""
        age = len(self.past_days) + 1
        random, time_ms = self._random, self._now_ms - age * _DAY_MS
        zone = ZoneInfo(self._app.values["timezone"])
        self.past_days.append(datetime.fromtimestamp(time_ms // 1000, zone).date().isoformat())
        users = [f"past-{age}-{number}" for number in range(220)]
        pairs = [(users[0], 1)] * 100 + [(users[1], 1)] * 101 + [(user, 2) for user in users]
        lines = [
            click_record(time_ms + number * 997, random.choice(_PLACES[:2]), *pair, **_further(random))
            for number, pair in enumerate(pairs)
        ]
        partition = random.randrange(CLICK_PARTITIONS)
        events = [event for line in lines for event in events_of(random, line, self._now_ms)]

        async def send(kind, records, partition):
            async with self._producer() as producer:
                batch = producer.create_batch()
                assert all(batch.append(key=None, value=line.encode(), timestamp=None) for line in records)
                await (await producer.send_batch(batch, self._app.topic(kind), partition=partition))
            self.sent[kind] += records

        # The first click starts the day's clock, so the impressions go before it.
        asyncio.run(send("impression", events, 0))
        asyncio.run(send("click", lines, partition))
        self._past_clicks += len(lines)

    def forget_today(self):
        """Call it at a pause, once today has been cleared."""
        self.cleared = len(self.sent["click"])
        self.uncounted = self._cleared_clicks = self.cleared - self._past_clicks
        self._counted.clear()
        self._beacons = 0

    def _mixed_clicks(self, random):
        """The steady clicks, a fifth as many planted ones, and now and then a bad record or a resend."""
        steady, planted = self._steady_clicks(random), self._planted_clicks(random)
        earlier = deque(maxlen=_RESENT_FROM)
        while True:
            lines = [next(planted if random.random() < 1 / 6 else steady)]
            earlier += lines
            copy = random.choice(earlier)
            lines += random.choices([[], [BAD_CLICK], [copy], [_stamped_anew(copy)]], [96, 1, 2, 1])[0]
            for line in lines:
                self.uncounted += line == BAD_CLICK or line in self._counted
                self._counted.add(line)
                yield line

    def _planted_clicks(self, random):
        planter, hour_ms = Planter(random), (self._now_ms - _SPAN_MS) // HOUR * HOUR
        patterns = planter.honest + planter.fraud
        while True:
            for pattern in random.sample(patterns, len(patterns)):
                made = [
                    click_record(t, _PLACES[0], user, ad, **further)
                    for t, user, ad, further, _ in pattern(hour_ms)
                ]
                yield from random.sample(made, len(made))

    def _steady_clicks(self, random):
        """Eight users at a time, each on the way to exactly 100 or 101 clicks on one ad, and a few others."""
        numbers = count()

        def visit(size=None):
            user, ads = next(numbers), random.sample(range(_ADS), 3)
            own = [ads[0]] * (size or 100 + user % 2) + ads[1:]
            return [(user, ad) for ad in random.sample(own, len(own))]

        # The first visits differ in length, so that the offences are spread out.
        visits = [visit(1 + 12 * number) for number in range(8)]
        while True:
            index = random.randrange(len(visits))
            user, ad = visits[index].pop()
            visits[index] = visits[index] or visit()
            time_ms = self._now_ms - random.randrange(12) * _SPAN_MS // 12 - random.randrange(120_000)
            yield click_record(time_ms, random.choice(_PLACES), user, ad, **_further(random))

    def _tick(self):
        """Yields the kind, the record and any partition."""
        while self._unsent_beacons:
            yield self._unsent_beacons.popleft()
        more = self._hurried.popleft() if self._hurried else 0
        for line in islice(self._clicks, self._clicks_a_tick + more):
            yield "click", line, None
            for event in events_of(self._events_random, line, self._now_ms):
                yield "impression", event, None
        for kind, stream in self._streams.items():
            yield kind, next(stream), None

    async def _send(self):
        producer, unconfirmed = self._producer(), set()
        await producer.start()
        while not self._ended:
            await asyncio.sleep(_TICK_S)
            for confirmation in [future for future in unconfirmed if future.done()]:
                unconfirmed.remove(confirmation)
                confirmation.result()
            if not self._wanted.is_set():
                if not unconfirmed:
                    self._resting.set()
                continue
            for kind, record, partition in self._tick():
                self.sent[kind].append(record)
                line = record.line() if kind == "action" else record
                unconfirmed.add(await producer.send(self._app.topic(kind), line.encode(), None, partition))
        # With the brokers down, stopping would wait for ever.
        await asyncio.wait([asyncio.ensure_future(producer.stop())], timeout=5)

    def _producer(self):
        """It outlasts an outage, and repeats nothing."""
        return AIOKafkaProducer(
            bootstrap_servers=self._app.values["kafka"],
            enable_idempotence=True,
            request_timeout_ms=300_000,
            max_batch_size=900_000,
            metadata_max_age_ms=2000,
            linger_ms=10,
        )


def _stamped_anew(line):
    record = json.loads(line)
    return json.dumps(record | {"time": record["time"] + 1})


def _further(random):
    """A few addresses and one publisher have much of the traffic."""
    return {
        "id": f"{random.getrandbits(64):x}",
        "ip": f"172.16.{random.randrange(2)}.{random.randrange(random.choice([2, 256]))}",
        "agent": BROWSER,
        "publisher": random.choice(["large", "large", "pub1", "pub2", ""]),
        "cost": random.choice([f"0.{random.randrange(1000):03}", ""]),
        "x_slot": random.choice(["top", "side"]),
    }
