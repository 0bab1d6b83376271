"""A wrong load is replaced as an analyst would do it, with both outputs on and a kill on the way."""

import json
import time

from tests.chaos.traffic import midday_zone
from tests.jobs.clicks.world import DAY
from tests.recount.clicks import Recount
from tests.support import until_equal


def test_a_wrong_load_is_cleared_and_fed_again(make_app):
    zone, now_ms = midday_zone(), int(time.time() * 1000)
    app = make_app(timezone=zone, jobs="clicks", click_fields="id=id,cost=cost", ban_threshold=5)
    recount = Recount(5, zone)
    yesterday = recount.day_of(now_ms - DAY)

    def send(clicks, age_ms=DAY, **fields):
        own = {"time": now_ms - age_ms, "city": "c"} | fields
        lines = [json.dumps({"user": f"u{n}", "id": f"c{n}"} | own) for n in range(clicks)]
        recount.add(lines)
        app.send_lines("click", lines, partitions=3)

    send(8, user="bot", province="wrong", ad="old", cost="9")
    send(1, age_ms=0, user="bot", province="p", ad="1", cost="0.25")
    worker = app.worker()
    until_equal(lambda: app.sql("SELECT userid FROM black_list"), [("bot",)])
    refused = app.run("days", "clear", yesterday, "--reason", "twice the price", stdin="n\n", check=False)
    assert refused.returncode and f"Clicks counted on {yesterday}: 8" in refused.stdout
    send(3000, province="wrong", ad="1", cost="4")
    done = app.run("days", "clear", yesterday, "--reason", "twice the price", stdin="y\n")
    assert "Clicks restored on other days: 1, for 0.25." in done.stdout
    recount.clear(yesterday)
    send(40, province="p", ad="1", cost="2")
    send(1, province="p", ad="unpriced")
    worker.kill()
    worker.start()
    until_equal(lambda: worker.get("/api/ledger")["ledger"], recount.ledger())
    bills = f"SELECT ad_id, valid, amount FROM ad_bill WHERE `date` = '{yesterday}' ORDER BY ad_id"
    until_equal(lambda: app.sql(bills), [("1", 40, 80), ("unpriced", 1, 0)])
    until_equal(lambda: app.sql("SELECT DISTINCT province FROM ad_stat"), [("p",)])
    until_equal(lambda: app.redis.hkeys(f"{app.redis_prefix}province:ads:count{yesterday}"), ["p"])
    until_equal(lambda: app.redis.smembers(f"{app.redis_prefix}ads:blacklist"), set())
    [entry] = worker.get("/api/audit", action="clear_day")["audit"]
    assert (entry["reason"], entry["clicks"], entry["settled"]) == ("twice the price", 3009, True)
    app.run("verify")
    closed = app.run("days", "close", "--through", yesterday, "--yes")
    assert "Valid clicks with no price: 1. Their ads are unpriced (1)" in closed.stdout
    late = app.run("days", "clear", yesterday, "--reason", "too late", "--yes", check=False)
    assert late.returncode and "is final or closing" in late.stderr
