"""The clicks of final days on real servers: through a kill, `forget`, a repartition and a restore."""

import asyncio
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
from aiokafka import TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.admin.app import open_app
from adflow.engine.frames import unpack
from adflow.engine.topology import build_topology
from adflow.runtime.fencing import writing
from tests.chaos.comparisons import every_row
from tests.chaos.verdicts import as_listed
from tests.jobs.clicks.world import DAY
from tests.moving.story import start, stop
from tests.recount.clicks import Recount
from tests.support import until

FIELDS = "id=id,ip=ip,agent=agent,x_slot=x_slot"
LISTED = ("time_ms", "day", "user", "ad", "id", "ip", "agent", "x_slot", "reason")
PERSONAL = dict.fromkeys(("user", "id", "ip", "agent", "x_slot"))


def feed(app, size):
    """Three past days, on which one user is banned."""
    rng, first_ms, lines = Random(1), (int(time.time()) * 1000 // DAY - 3) * DAY, []
    for number in range(size):
        user = "bot" if number % 20 == 0 else f"person{rng.randrange(size // 10)}"
        click = {"time": first_ms + rng.randrange(3 * DAY), "province": "p", "city": "c", "user": user}
        click |= {"ad": str(rng.randrange(3)), "id": f"c{number}", "ip": f"10.0.0.{number % 250}"}
        lines.append(json.dumps(click | {"agent": f"agent of {user}", "x_slot": "top"}))
    app.send_lines("click", lines, partitions=2)
    return Recount(threshold=10).add(lines)


def listed(worker, days):
    rows = every_row(worker, "/api/clicks", "clicks", **{"from": days[0], "to": days[-1]})
    return as_listed({name: click.get(name) for name in LISTED} for click in rows)


def expected(recount, forgotten=()):
    clicks = ({name: click[name] for name in LISTED} for click in recount.verdicts())
    return as_listed(click | PERSONAL if click["user"] in forgotten else click for click in clicks)


def begin(make_app, size, **settings):
    app = make_app(jobs="clicks", click_fields=FIELDS, ban_threshold=10, mysql_url=None, **settings)
    recount = feed(app, size)
    # With such small pages, the days' blocks are moved over many rounds.
    app.faust = [app.bin / "faust", "-A", "tests.chaos.rigged"]
    worker = app.worker(env={"PYTHONPATH": str(Path(__file__).parents[2]), "CHAOS_PAGE_ROWS": "1"})
    until(lambda: worker.get("/api/ledger")["ledger"].items() >= recount.ledger().items())
    return app, worker, recount, sorted(recount.singles)


async def archived(app):
    """Every block that the archive holds, as a frame."""
    async with open_app(app.settings()) as stored:
        return [
            unpack(record.value) async for record in stored.read_topic(f"{app.id}-archive") if record.value
        ]


def agents_in_archive(app):
    return {agent for block in asyncio.run(archived(app)) for agent in block["agent"]}


async def send_markers(app):
    settings = app.settings()
    async with writing(build_topology(settings), 0) as writer:
        await writer.keep_alive(*(TopicPartition(f"{app.id}-archive", n) for n in range(settings.partitions)))
    await asyncio.sleep(2)


def close(app, days):
    app.run("days", "close", "--through", days[-1], "--reason", "billed", "--yes")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_kept_clicks_outlast_a_kill_a_repartition_and_a_restore(make_app, tmp_path):
    app, worker, recount, days = begin(make_app, 4000, partitions=3)
    with ThreadPoolExecutor() as pool:
        pool.submit(worker.post, "/api/days/close", {"through": days[-1]})
        until(lambda: asyncio.run(archived(app)))
        worker.kill()
    assert 0 < sum(map(len, asyncio.run(archived(app)))) < 4000
    shutil.rmtree(worker.datadir)
    app.faust, app.workers = None, []
    worker = start(app, 3, count=2)
    close(app, days)
    assert listed(worker, days) == expected(recount)

    stop(app)
    app.run("repartition", 2)
    worker = start(app, 2, count=2)
    assert "agent of bot" in agents_in_archive(app)
    blanked = sum(click["user"] == "bot" for click in recount.verdicts())
    assert f"Blanked in final days: {blanked} click(s)" in app.run("forget", "bot").stdout
    assert listed(worker, days) == expected(recount, ["bot"])

    # Kafka compacts within a day. It is told to do so at once, and the worker's hourly marker is sent.
    stop(app)
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "max.compaction.lag.ms": "100"}
    resource = ConfigResource(ConfigResourceType.TOPIC, f"{app.id}-archive", eager)
    app.topics.admin(lambda admin: admin.alter_configs([resource]))
    until(lambda: asyncio.run(send_markers(app)) or "agent of bot" not in agents_in_archive(app), 120)
    usual = ConfigResource(ConfigResourceType.TOPIC, f"{app.id}-archive", {"cleanup.policy": "compact"})
    app.topics.admin(lambda admin: admin.alter_configs([usual]))
    worker = start(app, 2)
    assert listed(worker, days) == expected(recount, ["bot"])

    app.run("backup", path := tmp_path / "state.adflow")
    stop(app)
    app.run("reset", "--yes")
    assert f"{app.id}-archive" not in app.topics.names()
    app.run("restore", path, "--yes", partitions=4)
    worker = start(app, 4)
    assert listed(worker, days) == expected(recount, ["bot"])

    app.topics.delete([f"{app.id}-archive"])
    refused = app.run("clicks", "--day", days[0], check=False)
    assert refused.returncode and f"{app.id}-archive" in refused.stderr and not refused.stdout
    stop(app)
    worker = start(app, 4)
    assert "Kafka has lost" in app.run("clicks", "--day", days[0], check=False).stderr
    assert "Kafka has lost" in app.run("backup", path).stderr
