"""How long summaries and answers stay, and how answers are stored."""

from adflow.engine.days.dates import DAY_MS, day_of
from adflow.engine.state.table import shard_of
from adflow.jobs.sessions import results, store, tables
from adflow.jobs.sessions.tables import ANSWER_PARTS, TASK_NEWS
from tests.jobs.sessions import generate
from tests.jobs.sessions.generate import START_MS, Action, Profile


def send(rig, channel, items):
    rig.send(channel, shard_of("t", 3), items)
    rig.settle()


async def test_summaries_outlast_their_day_and_go_with_the_history(rig):
    rig.act([Action("u", "s", START_MS)])
    rig.introduce([Profile("u", 20)])
    rig.settle()
    rig.advance(4 * DAY_MS)
    rig.act([Action("u", "late", START_MS)])
    rig.advance(85 * DAY_MS)
    assert (await rig.answer())["sessions"] == 1
    assert [reject["reason"] for reject in rig.rejects] == ["late"]
    rig.restart()
    rig.advance(2 * DAY_MS)
    assert rig.stored(store.SESSION_NODES) == rig.stored(store.SESSION_BLOCKS) == []
    rig.act([Action("u", "back", rig.now_ms())])
    assert (await rig.answer(startAge=20))["sessions"] == 1


async def test_an_answer_is_read_whole_stored_once_and_expires(rig):
    rig.act(list(generate.actions(1, 1300, steps=(2,))))
    answer = await rig.answer(sampleSize=1100)
    parts = results.split_answer(answer)
    assert await results.read_task(rig, "t") is None
    send(rig, ANSWER_PARTS, parts[:-1])
    assert (await results.read_task(rig, "t"))["state"] == "running"
    rig.advance(DAY_MS)
    send(rig, ANSWER_PARTS, parts)
    assert len(rig.stored(tables.TASK_RESULTS)) == 1101
    rig.restart()
    rig.advance(89 * DAY_MS)
    assert await results.read_task(rig, "t") == {"state": "done", **answer}
    rig.advance(2 * DAY_MS)
    assert await results.read_task(rig, "t") is None
    assert rig.stored(tables.TASK_RESULTS) == rig.stored(tables.TASK_STATES) == []


async def test_a_task_that_falls_silent_has_failed(rig):
    send(rig, TASK_NEWS, [("t", {"state": "running", "progress": 0.25})])
    rig.advance(results.SILENCE_MS)
    assert await results.read_task(rig, "t") == {"task_id": "t", "state": "running", "progress": 0.25}
    rig.advance(1)
    state = await results.read_task(rig, "t")
    assert state["state"] == "failed"
    assert "run the task again" in state["error"]


async def test_only_records_that_a_task_would_read_make_it_stale(rig):
    rig.act([Action("u", "s", START_MS)])
    day = day_of(START_MS, rig.settings.zone)
    answer = await rig.answer(endDate=day, startAge=20)
    taken = results.records_read_by(answer["task"], await rig.gather(results.taken_here))
    send(rig, TASK_NEWS, [("t", {"state": "running", "progress": 0, "taken": taken})])
    send(rig, ANSWER_PARTS, results.split_answer(answer))

    async def newer():
        rig.settle()
        return (await results.tasks(rig))["tasks"][0]["newer_records"]

    rig.act([Action("u", "s", START_MS + 2 * DAY_MS)])
    assert await newer() == 0
    rig.act([Action("v", "s", START_MS)])
    rig.introduce([Profile("v", 30)])
    assert await newer() == 2
