"""A worker's folder, or part of Kafka, is lost or damaged."""

import shutil
import subprocess

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.runtime.clicks import clicks, expect
from tests.support import until_equal


def trim(app, topic, offset):
    app.topics.admin(lambda admin: admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(offset)}))


def dead_head(app, topic):
    """The first offset of a record that no later one replaces."""
    command = ["kcat", "-b", app.values["kafka"], "-C", "-t", topic, "-e", "-q", "-f", "%o %k\n"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return min({key: int(offset) for offset, key in (line.split(b" ", 1) for line in lines)}.values())


def test_the_tables_come_back_from_a_trimmed_log_and_over_a_damaged_folder(click_app):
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

    results = f"{app.id}-results"
    deletable = ConfigResource(ConfigResourceType.TOPIC, results, {"cleanup.policy": "compact,delete"})
    app.topics.admin(lambda admin: admin.alter_configs([deletable]))
    head = dead_head(app, results)
    assert head > 0
    trim(app, results, head)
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
