"""Lines from an outside client, through Kafka and plain workers, to Redis and MySQL."""

import time
from random import Random

from tests.chaos.comparisons import differences, in_mysql, in_redis, in_tables
from tests.recount.clicks import Recount
from tests.support import until, until_equal

CLICKS = 100_000
PARTS = 10
PLACES = ("河北,石家庄", "河北,保定", "山西,太原", "广东,深圳")
AREAS = {"河北": "华北", "山西": "华北"}


def clicks(random, now_ms):
    """Three days in no order. Bots stop at, or just past, the limit on one of them, and click on all."""
    moments = [[now_ms - day * 86_400_000 - 60_000 * m for m in (0, 1, 59, 60, 200)] for day in range(3)]

    def line(time_ms, user, ad):
        return f"{time_ms},{random.choice(PLACES)},{user},{ad}"

    lines = []
    for user in range(200):
        lines += [line(moments[user % 3][0], f"bot{user}", user % 10) for _ in range(100 + user % 2)]
        lines += [line(day[1], f"bot{user}", 10) for day in moments]
    lines += [line(moments[1][0], "huge", 3) for _ in range(30_000)]
    while len(lines) < CLICKS:
        lines.append(line(random.choice(random.choice(moments)), random.randrange(500), random.randrange(10)))
    random.shuffle(lines)
    return lines


def test_shuffled_days_with_bots_equal_a_recount_after_three_kills_and_a_rebalance(make_app, tmp_path):
    (areas := tmp_path / "areas.csv").write_text("".join(f"{p},{a}\n" for p, a in AREAS.items()), "utf-8")
    app = make_app(timezone="Asia/Shanghai", areas=areas, mysql_user_counts=True)
    lines = clicks(Random(1), int(time.time() * 1000))
    parts = [lines[number::PARTS] for number in range(PARTS)]
    app.send_lines("click", parts.pop(), partitions=5)
    worker = app.worker()

    def read():
        return worker.get("/api/ledger")["ledger"]["read"]

    for _ in range(3):
        before = until(read)
        app.send_lines("click", parts.pop())
        until(lambda: read() > before)  # noqa: B023
        app.send_lines("click", parts.pop())
        worker.kill()
        worker.start()
    second = app.worker(wait=False)
    while parts:
        app.send_lines("click", parts.pop())
        second.wait_ready()

    recount = Recount(timezone="Asia/Shanghai", areas=AREAS).add(lines)
    assert len(recount.blacklist()) == 101
    until_equal(lambda: second.get("/api/ledger")["ledger"], recount.ledger())
    until_equal(lambda: differences(in_tables(second, recount)), [])
    until_equal(lambda: differences(in_redis(app, recount)), [])
    until_equal(lambda: differences(in_mysql(app, recount)), [])
