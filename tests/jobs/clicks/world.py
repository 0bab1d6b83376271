"""The click job on the driver, beside a recount that is told the same things."""

from datetime import UTC, datetime, timedelta
from itertools import count

from adflow.engine.driver import Driver
from adflow.engine.state.table import shard_of
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.ads import read_ads
from adflow.jobs.clicks.agents import build as click_job
from adflow.jobs.clicks.api.bans import blacklist
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import days, ledger, top_ads
from adflow.jobs.clicks.api.operators import outcomes, prepare_commands
from adflow.jobs.clicks.api.trend import trend
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.recount.clicks import Recount

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
ZERO_ID = "00000000-0000-0000-0000-000000000000"
PROVINCES = ["北京", "天津", "上海", "华北", "a", "a b"]
ADS = ["1", "2", "9", "10", "007", "7", "Ad", "ad", "广告"]


def at(text):
    """The milliseconds of an ISO time, which is in UTC unless it says otherwise."""
    time = datetime.fromisoformat(text)
    return int((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() * 1000)


NOON = at("2020-08-15T12:00")


def clicks(times, user="u", ad="1", time_ms=NOON, province="北京", city="北京"):
    return [(time_ms, province, city, user, ad)] * times


def user_named(number):
    return {7: ZERO_ID, 9: "-", 10: "${UID}"}.get(number, f"u{number}")


def random_clicks(rng, size, first_ms, last_ms, users=12):
    """Few enough users that many end near a small threshold, and now and then a bot with several pages."""
    made = []
    while len(made) < size:
        user, ad, start = user_named(rng.randrange(users)), rng.choice(ADS), rng.randint(first_ms, last_ms)
        for _ in range(300 if rng.random() < 0.004 else rng.choice([1, 1, 1, 1, 2, 3, 5])):
            time_ms = min(last_ms, start + rng.randrange(90 * MINUTE))
            made.append((time_ms, rng.choice(PROVINCES), rng.choice(["东", "西"]), user, ad))
    return made


async def every_page(answer, *arguments, **query):
    pages = [await answer(*arguments, **query)]
    while pages[-1]["next"]:
        pages.append(await answer(*arguments, **query, cursor=pages[-1]["next"]))
    return pages


async def every_row(key, answer, *arguments, **query):
    return [row for page in await every_page(answer, *arguments, **query) for row in page[key]]


class World:
    """Nothing runs until the driver steps or settles, which `check` and `wait` do."""

    def __init__(self, folder, now_ms=NOON, areas=None, **settings):
        self._areas_file = folder / "areas.csv"
        self._settings = {}
        self._offsets = count()
        self._seen_ms = {}
        self.rejected = 0
        self.outputs = []
        self.recount = Recount(timezone=settings.get("timezone", "UTC"))
        self.driver = Driver(self._topology(areas, settings), now_ms, self.outputs.append)

    def restart(self, areas=None, **settings):
        self.driver.restart(self._topology(areas, settings))

    def feed(self, rows, partition=0):
        for row in rows:
            self.rejected += not self.recount.click(*row)
            self._seen_ms.setdefault(self.recount.day_of(row[0]), self.driver.now_ms())
        self._send([",".join(map(str, row)).encode() for row in rows], partition)

    def feed_values(self, values):
        """Records as they are in Kafka. The recount does not hear of them."""
        self._send([value.encode() if isinstance(value, str) else value for value in values], 0)

    def command(self, user, action, day=None, id_=None, reason="a test"):
        """Gives an async function that settles, and then gives the command's outcome."""
        prepared = self.command_many([user], action, day, id_, reason)

        async def outcome():
            self.driver.settle()
            return (await outcomes(self.driver, prepared))[0]

        return outcome

    def command_many(self, users, action, day=None, id_=None, reason="a test"):
        """Gives the commands, for `outcomes`."""
        id_ = id_ or f"id{next(self._offsets)}"
        prepared = prepare_commands(self.driver, id_=id_, users=users, action=action, reason=reason, day=day)
        self.send_commands(prepared)
        for user in users:
            self.recount.command(user, action, self.driver.now_ms(), day)
        return prepared

    def send_commands(self, by_shard):
        """The recount does not hear of them."""
        for shard, items in by_shard.items():
            self.driver.send(channels.COMMANDS, shard, items)

    def store(self, name, user, rows):
        """Write rows to a table on the user's shard, as an earlier release left them, and restart."""
        shard = self.driver.shards[shard_of(user, len(self.driver.shards))]
        shard.rows(self.driver.topology.tables[name]).update(rows)
        shard.apply(shard.take_changes())
        self.restart()

    def wait(self, duration_ms):
        self.driver.settle()
        self.driver.advance(duration_ms)
        settings = self.driver.settings
        for day, seen_ms in self._seen_ms.items():
            end = (datetime.fromisoformat(day) + timedelta(days=1)).replace(tzinfo=self.recount.zone)
            age_days = (self.driver.now_ms() - max(seen_ms, end.timestamp() * 1000)) / DAY
            if age_days >= settings.keep_days:
                self.recount.close(day)
                if age_days >= settings.history_days:
                    self.recount.expire(day)

    async def check(self):
        """Settle, and compare every answer with the recount."""
        driver, recount = self.driver, self.recount
        driver.settle()
        assert await ledger(driver) == recount.ledger(self.rejected)
        assert await self.banned() == recount.blacklist()
        rows = await every_row("counts", counts, driver)
        found = {(r["day"], r["province"], r["city"], r["ad"]): (r["gross"], r["valid"]) for r in rows}
        assert found == recount.counts()
        totals = (await days(driver))["days"]
        assert {(d["day"],): (d["gross"], d["valid"]) for d in totals} == recount.counts("day")
        assert {d["day"] for d in totals if d["final"]} == recount.final.keys() - recount.expired
        for by in ("area", "province"):
            assert await self.top(by) == recount.top(by)
        minutes = sorted({key[1] for key in recount.clicks})
        for minute in minutes[:: max(1, len(minutes) // 4)]:
            end_ms = (minute + minute % 47) * MINUTE
            assert (await trend(driver, end=str(end_ms)))["trend"]["ads"] == recount.trend(end_ms)
        assert (await trend(driver))["trend"]["ads"] == recount.trend(driver.now_ms())

    async def banned(self):
        self.driver.settle()
        return {row["user"]: row["day"] for row in await every_row("blacklist", blacklist, self.driver)}

    async def valid(self):
        """By day."""
        self.driver.settle()
        return {row["day"]: row["valid"] for row in (await days(self.driver))["days"]}

    async def top(self, by="area"):
        self.driver.settle()
        rows = await every_row("top", top_ads, self.driver, by=by)
        return {(row["day"], row[by]): [(e["ad"], e["clicks"]) for e in row["ads"]] for row in rows}

    def rows(self, name):
        table = self.driver.topology.tables[name]
        return [row for shard in self.driver.shards for row in self.driver.view(shard).inspect(table)]

    def _send(self, values, partition):
        offsets = [next(self._offsets) for _ in values]
        layout = Layout(CLICK, self.driver.settings)
        self.driver.feed("route", layout.parse("clicks", partition, offsets, values, self.driver.now_ms()))

    def _topology(self, areas, settings):
        self._settings |= settings
        if areas is not None:
            self._areas_file.write_text("".join(f"{p},{area}\n" for p, area in areas.items()), "utf-8")
            self._settings["areas"] = self._areas_file if areas else None
            self.recount.areas = areas
        made = Settings(_env_file=None, **self._settings)
        self.recount.threshold, self.recount.top_n = made.ban_threshold, made.top_n
        return Topology(made, [click_job(made, ads=made.ads and read_ads(made.ads))])
