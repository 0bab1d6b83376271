"""The manifest, migrations, and workers of different versions."""

import json
import signal

import pytest

from adflow.errors import UserError
from adflow.runtime.kafka.topics import internal_topics
from adflow.runtime.manifest import check_pinned
from tests.chaos.traps import rig_workers, spring_trap
from tests.promises.test_stored_state import FORMATS, unpack
from tests.runtime.clicks import answer, clicks, expect, status
from tests.support import until, until_equal

MANIFEST = {"format": 1, "epoch": "first", "timezone": "UTC", "partitions": 4, "search_cities": ""}


async def epoch_after(app, *records, **settings):
    app.topics.create(f"{app.id}-settings")
    app.topics.send(f"{app.id}-settings", map(json.dumps, records))
    return await check_pinned(app.settings(**settings), dict.fromkeys(internal_topics(app.settings()), 4))


async def test_the_newest_record_of_the_first_epoch_counts(click_app):
    app = click_app()
    changed, lost_the_race = MANIFEST | {"timezone": "Asia/Tokyo"}, MANIFEST | {"epoch": "second"}
    assert await epoch_after(app, MANIFEST, changed, lost_the_race, timezone="Asia/Tokyo") == "first"
    with pytest.raises(UserError, match="stored by a newer adflow, in format 99"):
        await epoch_after(app, MANIFEST | {"format": 99})


async def test_a_setting_that_was_not_yet_pinned_has_its_default(click_app):
    app = click_app()
    earlier = {name: value for name, value in MANIFEST.items() if name != "search_cities"}
    assert await epoch_after(app, earlier) == "first"
    with pytest.raises(UserError, match="stored with ''; set ADFLOW_SEARCH_CITIES back"):
        await epoch_after(app, search_cities="北京")


def start(app, module, wait=True, **env):
    env = rig_workers(app) | env
    app.faust = [app.bin / "faust", "-A", module]
    return app.worker(wait=wait, env=env)


def wait_until_it_waits(worker):
    until(lambda: answer(worker, "/readyz")[0] == 200)
    code, text = answer(worker, "/api/ledger")
    assert code == 503 and "another version of adflow" in text
    assert status(worker)["shards"] == []


def expect_of_release_1(worker, valid):
    ledger = {"read": valid, "valid": valid, "invalid": 0, "rejected": 0, "in_flight": 0}
    until_equal(lambda: worker.get("/api/ledger")["ledger"], ledger)


def test_a_migration_waits_for_older_workers_and_survives_a_kill(click_app):
    app = click_app(partitions=1)
    app.send("click", [click for user in range(50) for click in clicks(1, user=user, ad=user)])
    old = app.worker()
    expect(old, 50)

    new = start(app, "tests.runtime.migrated", wait=False)
    wait_until_it_waits(new)
    assert [json.loads(record)["format"] for record in app.topics.read(f"{app.id}-settings")] == [3]
    old.process.terminate()
    spring_trap(new, "after-commit kill")
    assert new.wait() == -signal.SIGKILL
    assert [json.loads(record)["format"] for record in app.topics.read(f"{app.id}-settings")] == [5]

    old.wait()
    old.start(wait=False)
    new.start()
    app.send("click", clicks(1))
    expect(new, 51)
    rows = {row["key"]["part"]: row["value"] for row in new.get("/api/tables/formats")["rows"]}
    assert rows == {"count": 50, "square": 50 * 50, "rows": {"format": 5}}
    assert old.wait() == 1
    assert "stored by a newer adflow, in format 5" in old.log


@pytest.mark.slow
def test_a_rolling_upgrade_from_release_1_passes_each_wait_for_readiness(click_app, tmp_path):
    """Each worker is stopped, upgraded in its folder and waited for, as an orchestrator does it."""
    app = click_app()
    release_1 = {"PYTHONPATH": str(unpack(FORMATS[1], tmp_path))}
    app.send("click", clicks(10), partitions=4)
    old_workers = [start(app, "earlier_release", **release_1) for _ in range(3)]
    for number, old in enumerate(old_workers, 1):
        expect_of_release_1(old, 10 * number)
        assert old.stop() == 0
        app.send("click", clicks(10, user=number))
        old.datadir.rename(app.folder / f"worker-{len(app.workers) + 1}")
        start(app, "adflow")
    new_workers = app.workers[3:]
    until_equal(lambda: sorted(len(status(new)["shards"]) for new in new_workers), [1, 1, 2])
    for new in new_workers:
        expect(new.wait_ready(), 40)


@pytest.mark.slow
def test_release_1_never_shares_the_app_with_later_code(click_app, tmp_path):
    app = click_app()
    release_1 = {"PYTHONPATH": str(unpack(FORMATS[1], tmp_path))}
    app.send("click", clicks(10))
    old = start(app, "earlier_release", **release_1)
    new = start(app, "adflow", wait=False)
    wait_until_it_waits(new)
    app.send("click", clicks(10))
    expect_of_release_1(old, 20)

    assert old.stop() == 0
    app.send("click", clicks(10))
    expect(new, 30)
    assert old.start(wait=False).wait() == 1
    assert "stored by a newer adflow" in old.log

    assert new.stop() == 0
    assert old.start(wait=False).wait() == 1
    assert old.log.count("stored by a newer adflow") == 2


def test_a_running_worker_exits_at_a_message_that_it_does_not_know(click_app):
    app = click_app(partitions=1)
    app.send("click", clicks(1))
    worker = app.worker()
    expect(worker, 1)
    app.topics._kcat("-P", "-t", f"{app.id}-shuffle", "-k", "screen", data=b'[1,"new kind","",[]]\n')
    assert worker.wait() == 1
    assert "does not know" in worker.log.splitlines()[-1]
    assert "Restarting" not in worker.log
