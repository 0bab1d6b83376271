"""What a worker sets up when it starts, what it refuses, and its first records."""

import json

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.errors import UserError
from adflow.runtime.kafka.topics import internal_topics
from adflow.runtime.manifest import check_pinned
from tests.runtime.clicks import NOW_MS, clicks, expect, status, wait_until_level
from tests.support import until


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app(jobs="clicks", redis_url=None, mysql_url=None)
    app.worker()
    return app


def test_no_state_and_no_unread_letter_can_expire(app):
    def config(kind):
        resource = ConfigResource(ConfigResourceType.TOPIC, f"{app.id}-{kind}")
        [response] = app.topics.admin(lambda admin: admin.describe_configs([resource]))
        return {name: value for name, value, *_ in response.resources[0][-1]}

    for kind in ("changelog", "results"):
        assert config(kind).items() >= {("cleanup.policy", "compact"), ("max.compaction.lag.ms", "86400000")}
    for kind in ("shuffle", "settings"):
        assert config(kind).items() >= {("retention.ms", "-1"), ("retention.bytes", "-1")}


@pytest.mark.parametrize(
    "changed", [{"timezone": "Asia/Shanghai"}, {"partitions": 5}, {"search_cities": "北京"}]
)
async def test_a_pinned_setting_cannot_change(app, changed):
    counts = dict.fromkeys(internal_topics(app.settings()), 4)
    [name] = changed
    with pytest.raises(UserError, match=f"set ADFLOW_{name.upper()} back"):
        await check_pinned(app.settings(**changed), counts)


def test_a_refused_worker_says_why_and_exits(app):
    pinned = app.worker(wait=False, timezone="Asia/Shanghai")
    (app.folder / f"worker-{len(app.workers) + 1}").symlink_to(app.workers[0].datadir)
    locked = app.worker(wait=False)
    for worker, fix in ((pinned, "set ADFLOW_TIMEZONE back"), (locked, "--datadir")):
        assert worker.wait() == 1
        assert fix in worker.log.splitlines()[-1]
        assert "Traceback" not in worker.log


def test_poison_records_are_rejects_with_their_offsets(app):
    worker = app.workers[0]
    poison = [
        None,
        "1597420800000,short",
        clicks(1)[0].encode("gbk"),
        "yesterday,p,c,u,1",
        "x" * 900_000,
        clicks(1, time_ms=NOW_MS + 365 * 86_400_000)[0],
    ]
    app.topics.send(app.topic("click"), [*clicks(5), *poison, *clicks(5)], partition=0)
    expect(worker, 10, rejected=6)
    rejects = [json.loads(reject) for reject in app.topics.read(f"{app.id}-rejects")]
    assert [reject["offset"] for reject in rejects] == list(range(5, 11))
    wait_until_level(worker)
    until(lambda: not any(status(worker)["lag"].values()))


@pytest.mark.slow
def test_a_backlog_of_a_million_is_read_quietly_while_http_answers(click_app):
    app = click_app()
    app.send_lines("click", (f"{NOW_MS},p,c,{n % 20_001},{n % 3}" for n in range(1_000_000)), partitions=5)
    worker = app.worker()
    seen = set()

    def is_done():
        response = worker.request("GET", "/api/ledger")
        if response.status != 200:
            return False
        # Under a backlog the sums are held back, so only `read` is sure to move.
        ledger = response.json()["ledger"]
        seen.add(ledger["read"])
        return ledger["valid"] == 1_000_000

    until(is_done, timeout_s=400)
    assert seen - {0, 1_000_000}, "nothing was answered on the way"
    # It says that it is ready each time that it has joined the group.
    assert worker.log.count("Ready") == 1
    assert len(worker.log.splitlines()) < 30
