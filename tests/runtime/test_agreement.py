"""Workers whose settings differ."""

import json

import pytest

from adflow.engine.topology import build_topology
from adflow.runtime.membership import shared_settings
from adflow.settings import Settings
from tests.runtime.clicks import clicks, expect, status
from tests.support import until, until_equal


def shared(**values):
    return shared_settings(build_topology(Settings(_env_file=None, **values)))


@pytest.mark.parametrize(
    "changed",
    [
        {"ban_threshold": 5},
        {"jobs": "clicks"},
        {"top_n": 5},
        {"keep_days": 4},
        {"history_days": 4},
        {"click_topic": "other"},
        {"click_fields": "user,ad,time,province,city"},
        {"search_where": "kind=search"},
        {"input_timezone": "Asia/Tokyo"},
        {"redis_url": "redis://localhost"},
        {"redis_prefix": "other:"},
    ],
)
def test_a_setting_that_changes_results_is_compared(changed):
    assert dict(shared(**changed).items() - shared().items()).keys() == changed.keys()


def test_logins_addresses_and_spellings_are_not_compared(tmp_path):
    for name, text in {
        "a": "河北,华北\n山西,华北\n",
        "b": "山西,华北\n河北,华北\n",
        "c": "河北,华北\n",
    }.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    one = shared(redis_url="redis://:s3cret@one", jobs="clicks,searches", areas=tmp_path / "a", keep_days="3")
    other = {"redis_url": "redis://other", "jobs": "searches,clicks", "cache_mb": 99, "kafka": "other:9092"}
    assert one == shared(**other, areas=tmp_path / "b", resource_dir=tmp_path)
    assert one != shared(**other, areas=tmp_path / "c")
    assert "s3cret" not in json.dumps(one)


def test_one_threshold_holds_at_a_time_and_a_rolling_restart_changes_it(click_app, redis_url):
    app = click_app(ban_threshold=10, redis_url=redis_url)
    first = app.worker()
    second = app.worker(ban_threshold=5)
    users = [f"user {number}" for number in range(20)]
    app.send("click", [click for user in users for click in clicks(7, user=user)], partitions=4)
    expect(first, 140)
    assert (status(first)["shards"], status(second)["shards"]) == ([0, 1, 2, 3], [])
    assert "ADFLOW_BAN_THRESHOLD is 5, not 10" in app.run("status").stdout
    expect(second, 140)
    assert not app.redis.exists(f"{app.redis_prefix}ads:blacklist")

    assert first.stop() == 0
    first.env["ADFLOW_BAN_THRESHOLD"] = "5"
    first.start()
    until_equal(lambda: [len(status(worker)["shards"]) for worker in (first, second)], [2, 2])
    expect(second, 0, invalid=140)
    until(lambda: app.redis.smembers(f"{app.redis_prefix}ads:blacklist") == set(users))
    assert status(first)["warnings"] == {}
