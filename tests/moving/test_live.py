"""Backup, restore and repartition on real servers, with all four jobs."""

import threading

import pytest

from tests.chaos.comparisons import differences, in_tables
from tests.jobs.clicks.world import DAY
from tests.moving import rules
from tests.moving.story import THRESHOLD, Story, begin, start, stop
from tests.support import until, until_equal
from tests.support.servers import own_kafka

OLDER_DAY = "INSERT INTO ad_day (date, gross, valid, invalid, final) VALUES ('2001-02-03', 5, 4, 1, 1)"


def back_up_mid_stream(story, path):
    """Clicks flow before, during and after the cut."""
    done = threading.Event()

    def flow():
        while not done.wait(0.05):
            story.click(story.click_lines(15))
        story.click(story.click_lines(15))

    thread = threading.Thread(target=flow)
    thread.start()
    try:
        story.app.run("backup", path)
    finally:
        done.set()
        thread.join()


def test_an_app_is_backed_up_repartitioned_and_set_back(make_app, tmp_path):
    story, path = Story(make_app, tmp_path), tmp_path / "state.adflow"
    app = story.app
    worker = begin(story, workers=2)
    back_up_mid_stream(story, path)
    assert "running workers (2)" in app.run("repartition", 3, check=False).stderr
    story.feed(1)
    stop(app)

    assert "ADFLOW_PARTITIONS=3" in app.run("repartition", 3).stdout
    assert sorted(t for t in app.topics.names() if t.startswith(app.id)) == [
        f"{app.id}-{kind}" for kind in ("archive", "changelog", "rejects", "results", "settings", "shuffle")
    ]
    worker = start(app, 3)
    story.check(worker)
    assert story.enriched() == story.matched()
    assert sorted(each.name for each in worker.datadir.glob("v1/tables/*")) == [
        "shard-0",
        "shard-1",
        "shard-2",
    ]

    # The backup lacks this ban, so the restore must take it out of Redis and MySQL again.
    worker.post("/api/blacklist/too-late/ban", {"reason": "after the backup"})
    until(lambda: app.sql("SELECT 1 FROM black_list WHERE userid = 'too-late'"))
    assert app.redis.sismember(f"{app.redis_prefix}ads:blacklist", "too-late")
    stop(app)
    assert "is not empty" in app.run("restore", path, "--yes", check=False).stderr
    app.run("reset", "--yes", mysql_url=None, redis_url=None)
    said = app.run("restore", path, stdin="y\n", partitions=2).stdout
    assert f"{app.topic('click')}: the same topic" in said
    worker = start(app, 2)
    story.take_an_old_click_back(worker)
    story.check(worker)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_four_partitions_go_to_seven_and_to_two_and_then_to_another_kafka(make_app, tmp_path):
    story, path = Story(make_app, tmp_path), tmp_path / "state.adflow"
    app = story.app
    worker = begin(story, workers=2)
    story.check(worker)
    for turn, count in ((1, 7), (2, 2)):
        story.apply(rules.FILES[turn % 2])
        story.feed(turn)
        for each in app.workers:
            each.kill()
        until(lambda count=count: not app.run("repartition", count, check=False).returncode)
        assert app.workers[0].start(wait=False).wait() == 1
        assert f"was stored with {count}" in app.workers[0].log
        worker = start(app, count, 2)
        story.take_an_old_click_back(worker)
        story.check(worker)
        assert story.enriched() == story.matched()
        assert len(app.topics.read(f"{app.id}-rejects")) == story.rejected
        app.run("verify")

    back_up_mid_stream(story, path)
    story.check(worker)
    stop(app)
    with own_kafka(tmp_path / "kafka") as kafka:
        twin = story.twin(kafka=kafka.address, app_id=app.id, partitions=3, tidy=False)
        for kind, count in {"click": 5, "search": 3, "action": 1, "measurement": 2, "user": 2}.items():
            mirror(app, twin, app.topic(kind), count)
        said = twin.run("restore", path, "--yes").stdout
        assert said.count(": a copy of the topic") == 5
        story.app, before = twin, story.enriched()
        story.feed(3)
        worker = twin.worker()
        story.take_an_old_click_back(worker)
        story.check(worker)
        assert before + story.enriched() == story.matched()
        worker.kill()


def mirror(app, other, topic, partitions):
    other.topics.create(topic, partitions)
    for number in map(str, range(partitions)):
        lines = app.topics._kcat("-C", "-t", topic, "-p", number, "-e", "-q")
        other.topics._kcat("-P", "-t", topic, "-p", number, "-X", "enable.idempotence=true", data=lines)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_a_new_topic_of_the_same_name_later_results_go_and_older_days_stay(make_app, tmp_path):
    story, path = Story(make_app, tmp_path), tmp_path / "state.adflow"
    app = story.app
    story.now_ms -= DAY
    story.feed(0)
    worker = start(app, 4)
    story.check_clicks(worker)
    app.run("backup", path)
    lost = f'{{"time":{story.now_ms + DAY},"province":"p","city":"c","user":"late","ad":"1"}}'
    app.send_lines("click", [lost] * (THRESHOLD + 1))
    until(lambda: len(app.sql("SELECT 1 FROM ad_day")) == len(story.clicks.open_days()) + 1)
    until(lambda: app.redis.sismember(f"{app.redis_prefix}ads:blacklist", "late"))
    stop(app)
    app.sql(OLDER_DAY)

    app.run("reset", "--yes", mysql_url=None, redis_url=None)
    app.topics.delete([app.topic("click")])
    until(lambda: app.topic("click") not in app.topics.names())
    story.click(story.click_lines(900))
    said = app.run("restore", path, "--yes", "--start-from", "earliest").stdout
    assert f"{app.topic('click')}: another topic" in said and "ADFLOW_START_FROM (earliest)" in said
    worker = start(app, 4)
    until_equal(lambda: differences(in_tables(worker, story.clicks, story.rejected)), [])
    app.run("verify")
    assert app.sql("SELECT gross FROM ad_day WHERE date = '2001-02-03'") == [(5,)]
    app.sql("DELETE FROM ad_day WHERE date = '2001-02-03'")
    story.check_clicks(worker)
