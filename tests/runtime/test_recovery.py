"""A worker's folder, or part of Kafka, is lost or damaged."""

import shutil

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from adflow.engine.topology import build_topology
from adflow.runtime.fencing import fence_all
from adflow.runtime.kafka.clients import connected, new_producer
from tests.runtime.clicks import NOW_MS, clicks, expect
from tests.support import until_equal


def trim(app, topic, offset):
    app.topics.admin(lambda admin: admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(offset)}))


def test_the_tables_come_back_without_a_folder_and_over_a_damaged_one(click_app):
    app = click_app(partitions=1)
    worker = app.worker()
    for total in (50, 100):
        app.send("click", clicks(50))
        expect(worker, total)
    app.send("click", clicks(3, user="suspect"))
    for action in ("ban", "unban", "ban"):
        worker.post(f"/api/blacklist/suspect/{action}", {"reason": "a test"})
    expect(worker, 100, invalid=3)
    assert worker.stop() == 0

    shutil.rmtree(worker.datadir)
    expect(worker.start(), 100, invalid=3)
    assert [ban["user"] for ban in worker.get("/api/blacklist")["blacklist"]] == ["suspect"]
    assert [(row["gross"], row["valid"]) for row in worker.get("/api/counts")["counts"]] == [(103, 100)]
    assert worker.stop() == 0

    [stored, *_] = worker.datadir.rglob("*.sst")
    stored.write_bytes(bytes(stored.stat().st_size))
    app.send("click", clicks(1))
    expect(worker.start(), 0, invalid=104)
    assert "Rebuilding the tables" in worker.log


def test_a_shuffle_that_lost_unread_messages_is_refused(click_app):
    app = click_app(partitions=1)
    worker = app.worker()
    worker.stop()
    shuffle = f"{app.id}-shuffle"
    app.topics.send(shuffle, ["never read"])
    trim(app, shuffle, -1)
    assert worker.start(wait=False).wait() == 1
    assert f"Kafka has deleted messages of the topic {shuffle}" in worker.log.splitlines()[-1]


async def test_an_old_open_transaction_of_no_worker_is_named_and_left_alone(click_app, caplog):
    app = click_app(partitions=1)
    settings, rejects = app.settings(), f"{app.id}-rejects"
    app.topics.create(rejects)
    producer = new_producer(settings, transactional_id=f"{app.id}-forgotten")
    async with connected(settings, producer), producer.transaction():
        await producer.send_and_wait(rejects, b"old", timestamp_ms=NOW_MS - 3_600_000)
        await fence_all(build_topology(settings))
        assert caplog.messages[-1].endswith(f" abort --topic {rejects} --partition 0 --start-offset 0")
    until_equal(lambda: app.topics.read(rejects), [b"old"])


def test_input_that_kafka_deleted_is_reported_and_a_folder_that_outlived_kafka_is_refused(click_app):
    app = click_app(partitions=1)
    app.send("click", clicks(3))
    worker = app.worker()
    expect(worker, 3)
    worker.stop()

    app.send("click", clicks(10))
    trim(app, app.topic("click"), 10)
    expect(worker.start(), 6)
    assert f"7 records of {app.topic('click')} partition 0 were deleted" in worker.log
    until_equal(lambda: worker.get("/api/status")["status"]["lost"], {"clicks": 7})
    worker.stop()

    app.topics.delete([topic for topic in app.topics.names() if app.id in topic])
    until_equal(lambda: [topic for topic in app.topics.names() if app.id in topic], [])
    assert worker.start(wait=False).wait() == 1
    assert "delete that folder" in worker.log.splitlines()[-1]
    assert "Traceback" not in worker.log
