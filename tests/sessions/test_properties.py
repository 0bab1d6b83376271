"""Order, batches, partitions and restarts change no answer."""

from random import Random

import pytest

from tests.sessions import generate
from tests.sessions.recount import counted, recount
from tests.sessions.rig import Rig


@pytest.mark.parametrize("seed", range(12))
async def test_answers_equal_a_recount(seed, small_slices, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr("adflow.jobs.sessions.summarise._PAGE_ENTRIES", random.choice([1, 5, 64]))
    partitions, zone = random.choice([1, 2, 5]), random.choice(["UTC", "Asia/Shanghai", "Asia/Kathmandu"])
    actions = list(generate.actions(seed, 200, steps=(1, 2, 3, 4, 6, 7, 9, 10, 30, 31, 60, 61)))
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
        for task in [{}, {"endDate": "2020-08-15"}, *(generate.task(seed * 10 + n) for n in range(5))]:
            expected = recount(actions, profiles, task, zone)
            assert counted(await rig.answer(**task)) == expected, task
        assert not rig.rejects


async def test_a_sample_keeps_its_size_when_sessions_change_hour_during_the_task(rig, small_slices):
    actions = [generate.Action(str(n), "s", generate.START_MS) for n in range(100)]
    rig.act(actions)

    async def move_sessions_between_the_passes(done):
        if done == 0.5:
            rig.act([action._replace(time_ms=action.time_ms - 1) for action in actions[:90]])
            rig.settle()

    sample = (await rig.answer(move_sessions_between_the_passes, sampleSize=30))["sample"]
    assert len({entry["user"] for entry in sample}) == len(sample) == 30
    assert sum(entry["steps"] == 2 for entry in sample) == 20
