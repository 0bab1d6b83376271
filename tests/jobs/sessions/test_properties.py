"""Order, batches, partitions and restarts change no answer."""

from itertools import count
from random import Random

import pytest

from adflow.jobs.sessions.answer import Totals
from adflow.jobs.sessions.store import QUIET_MS
from tests.jobs.sessions import generate
from tests.jobs.sessions.recount import counted, recount
from tests.jobs.sessions.rig import Rig


@pytest.mark.parametrize("seed", range(8))
async def test_answers_equal_a_recount(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr("adflow.jobs.sessions.store.SLICE_ENTRIES", 1000)
    monkeypatch.setattr("adflow.jobs.sessions.store._NODE_ENTRIES", random.choice([100, 400]))
    monkeypatch.setattr("adflow.jobs.sessions.answer._HELD_PER_HOUR", random.choice([1, 2]))
    monkeypatch.setattr("adflow.jobs.sessions.answer._HELD_SPARE", 1)
    partitions, zone = random.choice([1, 2, 5]), random.choice(["UTC", "Asia/Shanghai", "Asia/Kathmandu"])
    actions = list(generate.actions(seed, 120, steps=(1, 2, 3, 4, 6, 7, 9, 10, 30, 31, 60, 61)))
    random.shuffle(actions)
    profiles = generate.profiles(seed + 100) + generate.profiles(seed)

    with Rig(partitions=partitions, timezone=zone) as rig:
        waiting_actions, waiting_profiles = actions, profiles
        while waiting_actions or waiting_profiles:
            size = random.choice([1, 7, 400])
            rig.act(waiting_actions[:size], random.randrange(7))
            rig.introduce(waiting_profiles[: size % 9])
            waiting_actions, waiting_profiles = waiting_actions[size:], waiting_profiles[size % 9 :]
            rig.step(only=random.sample(range(partitions), random.randint(0, partitions)))
            if random.random() < 0.2:
                rig.restart()
            if random.random() < 0.05:
                rig.advance(QUIET_MS)
        for task in [{}, {"endDate": "2020-08-15"}, *(generate.task(seed * 10 + n) for n in range(5))]:
            expected = recount(actions, profiles, task, zone)
            assert counted(await rig.answer(**task)) == expected, task
        assert not rig.rejects


async def test_a_draw_that_held_too_few_is_repeated(rig, small_slices, monkeypatch):
    monkeypatch.setattr("adflow.jobs.sessions.answer._HELD_PER_HOUR", 1)
    monkeypatch.setattr("adflow.jobs.sessions.answer._HELD_SPARE", 0)
    actions = list(generate.actions(1, 200, hours=30))
    rig.act(actions)
    passes = []
    monkeypatch.setattr(
        "adflow.jobs.sessions.answer.Totals", lambda *room: passes.append(room) or Totals(*room)
    )
    for seed in range(6):
        task = {"sampleSize": 40, "seed": seed}
        assert counted(await rig.answer(**task)) == recount(actions, [], task)
    assert len(passes) > 6, "no task took a second pass"


@pytest.mark.parametrize("categories", [12, 300, 20_000])
async def test_top_sessions_are_exact_among_few_categories_and_too_many_to_follow(
    rig, categories, monkeypatch
):
    monkeypatch.setattr("adflow.jobs.sessions.store.SLICE_ENTRIES", 1000)
    actions = list(generate.actions(2, 2000, categories=categories))
    rig.act(actions)
    assert counted(await rig.answer()) == recount(actions, [], {})


async def test_an_answer_adds_up_while_actions_arrive(rig, small_slices):
    actions = [generate.Action(str(n), "s", generate.START_MS, click="1") for n in range(100)]
    rig.act(actions)
    hours = count(1)

    async def start_every_session_an_hour_earlier(done):
        time_ms = generate.START_MS - next(hours) * 3_600_000
        rig.act([action._replace(time_ms=time_ms, click=None) for action in actions])
        rig.settle()

    answer = await rig.answer(start_every_session_an_hour_earlier, sampleSize=30)
    assert (
        answer["sessions"] == sum(answer["step_length"].values()) == answer["categories"][0]["clicks"] == 100
    )
    assert len({entry["user"] for entry in answer["sample"]}) == len(answer["sample"]) == 30
