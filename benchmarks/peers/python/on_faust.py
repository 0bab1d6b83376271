"""The click job on stock Faust, exactly once, a click at a time. Four changelogs are its output."""

import logging
from typing import Any

import faust
import job

app = faust.App(
    job.ID,
    broker=f"kafka://{job.KAFKA}",
    broker_commit_every=100_000,
    broker_commit_interval=job.COMMIT_S,
    broker_max_poll_records=1000,
    cython_optimizations=True,
    datadir=job.FOLDER,
    key_serializer="raw",
    processing_guarantee="exactly_once",
    producer_linger=0.05,
    producer_max_batch_size=256 * 1024,
    store="rocksdb://",
    topic_disable_leader=True,
    topic_partitions=4,
    web_enabled=False,
)
# Under load it would warn of its full buffer all the time.
logging.getLogger("faust.transport.producer").setLevel(logging.ERROR)

topics = {
    name: app.topic(f"{job.ID}-{name}", key_type=bytes, value_serializer="json")
    for name in ("users", "provinces", "ads", "bans", "counts", "minutes", "top")
}
bans, counts, minutes, top = (
    app.Table(name, key_type=bytes, changelog_topic=topics[name])
    for name in ("bans", "counts", "minutes", "top")
)
user_ads, province_ads = (app.Table(name, key_type=bytes) for name in ("user-ads", "province-ads"))


def increment(table: Any, key: bytes) -> int:
    table[key] = clicks = table.get(key, 0) + 1
    return clicks


@app.agent(app.topic(job.INPUT, value_serializer="raw"))
async def route(lines: Any) -> None:
    async for line in lines:
        user, click = job.parse(line)
        await topics["users"].send(key=user.encode(), value=click)


@app.agent(topics["users"])
async def screen(clicks: Any) -> None:
    async for user, (day, minute, province, city, ad) in clicks.items():
        banned = bans.get(user) is not None
        if not banned and increment(user_ads, user + f",{day},{ad}".encode()) > job.THRESHOLD:
            bans[user], banned = day, True
        await topics["provinces"].send(key=f"{day},{province}".encode(), value=(city, ad, not banned))
        if not banned:
            await topics["ads"].send(key=ad.encode(), value=minute)


@app.agent(topics["provinces"])
async def count(clicks: Any) -> None:
    async for place, (city, ad, is_valid) in clicks.items():
        key = place + f",{city},{ad}".encode()
        gross, valid = counts.get(key) or (0, 0)
        counts[key] = gross + 1, valid + is_valid
        if is_valid:
            before = top.get(place) or ()
            after = job.climb(before, ad, increment(province_ads, place + f",{ad}".encode()))
            if after is not before:
                top[place] = after


@app.agent(topics["ads"])
async def trend(clicks: Any) -> None:
    async for ad, minute in clicks.items():
        increment(minutes, b"%b,%d" % (ad, minute))


app.main()
