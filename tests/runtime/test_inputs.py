"""What a worker does when an input topic is replaced, held back, compacted or highly compressed."""

import asyncio
import json
import signal
import sys
import time
from pathlib import Path

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from adflow.admin.verify import verify
from adflow.runtime.kafka.reader import reading, wait_for_records
from tests.chaos.comparisons import table
from tests.runtime.clicks import NOW_MS, clicks, status, wait_until_level
from tests.support import own_kafka, until, until_equal
from tests.support.log_faults import create_again, cut_tail, open_transaction

DAY_MS = 86_400_000


def many(count, name, time_ms=NOW_MS):
    return [f"{time_ms},p,c,{name}{number},1" for number in range(count)]


def expect(worker, timeout_s=120, **counts):
    wanted = {"invalid": 0, "rejected": 0, "in_flight": 0} | counts
    until_equal(
        lambda: {name: worker.get("/api/ledger")["ledger"][name] for name in wanted}, wanted, timeout_s
    )


def warned(worker, words):
    return [warning for warning in status(worker)["warnings"].values() if words in warning]


def recount(app):
    check = asyncio.run(verify(app.settings(), print))[-1]
    assert check.passed and check.compared, check
    return " ".join(check.notes)


def test_a_topic_that_is_created_again_is_read_from_its_start(click_app):
    app = click_app(partitions=1)
    topic = app.topic("click")
    app.send("click", [*many(700, "a"), "a reject at offset 700"])
    worker = app.worker()
    expect(worker, valid=700, rejected=1)
    worker.stop()

    create_again(app.topics, topic, 1)
    app.send("click", many(1200, "b"))
    assert "no longer has what was read of partition 0" in recount(app)
    expect(worker.start(), valid=1900, rejected=1)
    assert warned(worker, "created again")

    # Frozen, the worker never sees the topic missing or shorter than its position.
    worker.signal(signal.SIGSTOP)
    create_again(app.topics, topic, 1)
    app.send("click", many(1500, "c"))
    worker.signal(signal.SIGCONT)
    expect(worker, valid=3400, rejected=1)
    assert "created again" in recount(app)


@pytest.mark.slow
def test_a_lost_tail_is_shown_and_nothing_is_counted_twice_or_skipped(click_app, tmp_path):
    with own_kafka(tmp_path) as kafka:
        app = click_app(kafka=kafka.address, tidy=False, partitions=1)

        def lose_tail(offset):
            kafka.kill()
            cut_tail(kafka.nodes[0], app.topic("click"), 0, offset)
            kafka.start()

        app.send("click", clicks(60, user="honest") + many(40, "a"))
        app.send("click", many(1, "last"))
        worker = app.worker()
        expect(worker, valid=101)
        lose_tail(100)
        until(lambda: warned(worker, "from offset 100 on. The 1 offset"))
        app.send("click", many(10, "b"))
        expect(worker, valid=111)

        # This time the log grows past the stored position before the worker looks.
        worker.stop()
        lose_tail(100)
        app.send("click", many(50, "c"))
        expect(worker.start(), valid=161)
        assert table(worker, "intake")["route",]["truncated"] == 11
        assert "lost the tail" in recount(app)


def test_an_open_transaction_shows_as_lag_is_named_and_holds_the_day_open(click_app):
    old_ms = NOW_MS - 5 * DAY_MS
    app = click_app(partitions=1, keep_days=1 / 86_400)
    topic, shuffle = app.topic("click"), f"{app.id}-shuffle"
    app.topics.create(topic, 1)
    app.send("click", many(1, "first", old_ms))

    def step():
        [entry] = table(worker, "calendar").values()
        return entry["step"]

    with open_transaction(app.topics, topic, many(1, "aborted", old_ms)):
        app.send("click", many(500, "behind", old_ms))
        worker = app.worker()
        until_equal(lambda: table(worker, "calendar") and step(), "drain")
        with open_transaction(app.topics, shuffle, ["aborted"]):
            until(lambda: warned(worker, f"holds back {topic} (partition 0 at offset 1)"))
            until(lambda: warned(worker, f"holds back {shuffle}"))
            now = status(worker)
            assert (now["lag"][topic], now["lag"][shuffle], now["caught_up_ms"]) == (501, 1, None)
            assert step() == "drain"
    until_equal(step, "final")
    expect(worker, valid=501)

    with open_transaction(app.topics, shuffle, ["aborted"]):
        opened_ms = time.time() * 1000
        until(lambda: status(worker)["lag"][shuffle])
        app.send("click", many(1, "today"))
        expect(worker, valid=502)
        time.sleep(3)  # The monitor measures twice in this time.
        assert status(worker)["caught_up_ms"] < opened_ms
    wait_until_level(worker)
    until(lambda: not warned(worker, "holds back"))


def test_each_line_of_a_value_is_a_record_and_each_reject_is_replayed_once(click_app):
    app = click_app(partitions=1, click_where="kind=click", click_fields="time,province,city,user,ad")
    day = time.strftime("%Y~%m~%d", time.gmtime())

    def line(user, when=NOW_MS, kind="click"):
        return json.dumps({"time": when, "province": "p", "city": "c", "user": user, "ad": "1", "kind": kind})

    async def send(lines):
        async with AIOKafkaProducer(bootstrap_servers=app.topics.address) as producer:
            await producer.send_and_wait(app.topic("click"), "\n".join(lines).encode(), b"a key")

    app.topics.create(app.topic("click"), 1, {"cleanup.policy": "compact"})
    asyncio.run(send([line("a", day), line("b"), line("c", day), line("d", "never"), line("e", kind="view")]))
    worker = app.worker()
    until(lambda: table(worker, "intake").get(("route",), {}).get("rejected") == 3)
    assert warned(worker, "is compacted") and worker.log.count("is compacted") == 1
    wait_until_level(worker)
    assert not warned(worker, "clock")
    worker.stop()

    app.values["time_format"] = worker.env["ADFLOW_TIME_FORMAT"] = "%Y~%m~%d"
    assert not recount(app)
    worker.start()
    for taken_in in (2, 0):
        result = json.loads(app.run("rejects", "replay", "--json").stdout)["replay"]
        assert (result["found"], result["taken_in"]) == (3, taken_in)
    intake = table(worker, "intake")["route",]
    assert [intake[name] for name in ("read", "skipped", "rejected", "replayed")] == [5, 1, 1, 2]
    assert {key[1] for key in table(worker, "user_ads")} == {"a", "b", "c"}
    assert not recount(app)


# Its clicks need a registry, which is down while the file `down` exists. Its clock is three hours slow.
RIGGED = """
import asyncio, os, time
from adflow.errors import UnavailableError
from adflow.formats.decoder import Decoder

async def prepare(decoder, values):
    if decoder.layout.schema.prefix == "click" and os.path.exists("down"):
        await asyncio.sleep(2)
        raise UnavailableError("the registry does not answer")

Decoder.prepare = prepare
# A worker would skip the preparing of plain text.
Decoder.needs_schemas = True
time.time = lambda real=time.time: real() - 3 * 3600
from faust.cli.faust import cli
cli()
"""


@pytest.mark.slow
def test_a_registry_that_is_down_pauses_one_job_and_a_wrong_clock_is_named(click_app):
    old_ms = NOW_MS - 5 * DAY_MS
    app = click_app(partitions=2, jobs="clicks,searches", keep_days=1 / 86_400)
    app.faust = [sys.executable, "-c", RIGGED, "-A", "adflow"]
    (app.folder / "down").touch()
    app.send("click", many(300, "a", old_ms), partitions=3)
    worker = app.worker()
    until_equal(lambda: status(worker)["paused"], {"clicks": "the registry does not answer"})
    app.send("search", [f"{old_ms}\tword\tu\tc"])
    until(lambda: "word" in str(worker.get("/api/keywords")["days"]))
    now = status(worker)
    assert (now["lag"][app.topic("click")], now["caught_up_ms"]) == (300, None)
    expect(worker, read=0)
    assert warned(worker, "clock is 3.0 hours behind Kafka's")

    (app.folder / "down").unlink()
    expect(worker, valid=300)
    # The days were due a second after their first records, but none closes by a wrong clock.
    assert {entry["step"] for entry in table(worker, "calendar").values()} == {"open"}
    assert not status(worker)["paused"]
    assert (worker.log.count("job is paused"), status(worker)["restarts"]) == (1, 0)


def test_a_new_app_starts_from_a_time_in_any_spelling_of_a_record(click_app):
    app = click_app(partitions=1)
    app.send("click", clicks(3))
    start_s = int(time.time()) + 1
    until(lambda: time.time() > start_s)
    app.send("click", clicks(2))
    worker = app.worker(start_from=time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime(start_s)))
    wait_until_level(worker)
    expect(worker, read=2)


async def send_padded(app, count):
    padding = "x" * 20_000
    options = {"compression_type": "zstd", "max_batch_size": 900_000, "linger_ms": 50}
    app.topics.create(app.topic("click"), 4)
    async with AIOKafkaProducer(bootstrap_servers=app.topics.address, **options) as producer:
        for number in range(count):
            value = f"{NOW_MS},p,c,u{number},1,{padding}".encode()
            await producer.send(app.topic("click"), value, partition=number % 4)


async def test_a_reader_takes_no_more_than_its_limit_of_decompressed_bytes(click_app):
    app = click_app()
    await send_padded(app, 1000)
    sizes = []
    async with reading(app.settings()) as reader:
        reader.assign({TopicPartition(app.topic("click"), number): 0 for number in range(4)})
        while sum(sizes) < 1000:
            await wait_for_records([reader], 1)
            sizes.append(sum(map(len, (await reader.take(max_bytes=1_000_000)).values())))
    assert (sum(sizes), max(sizes)) == (1000, 50)


@pytest.mark.slow
def test_two_gigabytes_of_compressed_clicks_take_under_one_of_memory(click_app):
    app = click_app()
    asyncio.run(send_padded(app, 100_000))
    worker = app.worker()
    expect(worker, timeout_s=400, valid=100_000)
    peak_kib = int(Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    print(f"peak: {peak_kib >> 10} MiB")
    assert peak_kib < 1 << 20
