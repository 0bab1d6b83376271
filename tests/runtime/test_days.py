"""Days close and expire on live workers, by the clock."""

import json
import shutil
import time

from tests.chaos.comparisons import table
from tests.chaos.traffic import midday_zone
from tests.recount.clicks import Recount
from tests.runtime.clicks import NOW_MS, clicks, expect
from tests.support import until, until_equal

DAY_MS = 86_400_000
OLD_MS = NOW_MS - 5 * DAY_MS


def test_a_day_takes_what_came_during_an_outage_then_closes_and_expires_for_good(click_app, redis_url):
    zone = midday_zone()
    old, today = map(Recount(timezone=zone).day_of, (OLD_MS, NOW_MS))
    app = click_app(redis_url=redis_url, timezone=zone)

    def days_in(name):
        return {key[0] for key in table(worker, name)}

    def top(day):
        return app.redis.hget(f"{app.redis_prefix}area:ads:count{day}", "华北")

    app.send("click", clicks(3, time_ms=OLD_MS) + clicks(2), partitions=5)
    worker = app.worker()
    until_equal(lambda: top(old), '[{"1":3}]')
    expect(worker, 5)
    assert days_in("user_ads") == {old, today}
    since_ms = until(lambda: table(worker, "calendar").get(("clicks", old)))["since_ms"]
    worker.stop()

    # The deadline passes while no worker runs, with more than one round's worth waiting in Kafka.
    app.send_lines("click", clicks(150_000, user="bot", time_ms=OLD_MS) + clicks(4, time_ms=OLD_MS))
    worker.env["ADFLOW_KEEP_DAYS"] = str((time.time() * 1000 - since_ms) / DAY_MS)
    app.run("days", "shorten", "--keep-days", worker.env["ADFLOW_KEEP_DAYS"], "--yes")
    worker.start()
    until_equal(lambda: table(worker, "calendar")["clicks", old]["step"], "final")
    expect(worker, 9, invalid=150_000)
    assert days_in("user_ads") == {today}

    app.send("click", clicks(1, time_ms=OLD_MS))
    worker.post("/api/blacklist/u/ban", {"reason": "a test", "day": old})
    expect(worker, 7, invalid=150_002, rejected=1)
    assert [json.loads(reject)["reason"] for reject in app.topics.read(f"{app.id}-rejects")] == ["late"]
    until_equal(lambda: (top(old), top(today)), ('[{"1":7}]', None))
    worker.stop()

    shutil.rmtree(worker.datadir)
    worker.env["ADFLOW_HISTORY_DAYS"] = worker.env["ADFLOW_KEEP_DAYS"]
    app.run("days", "shorten", "--history-days", worker.env["ADFLOW_KEEP_DAYS"], "--yes")
    worker.start()
    until_equal(lambda: top(old), None)
    until_equal(lambda: (days_in("user_ads"), days_in("counts")), ({today}, {today}))
    app.send("click", clicks(1, time_ms=OLD_MS))
    expect(worker, 7, invalid=150_002, rejected=2)
