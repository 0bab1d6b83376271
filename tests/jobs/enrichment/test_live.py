"""The enrichment job on real workers."""

import json
import signal
import sys
import time
from datetime import UTC, datetime

import pytest

from tests.jobs.enrichment import dying
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin, resource_files, write_file
from tests.support import until, until_equal

OUTPUTS_OFF = {"redis_url": None, "mysql_url": None}


def status(worker):
    return worker.get("/api/enrichment")["enrichment"]


@pytest.mark.slow
def test_each_event_leaves_once_when_the_only_worker_that_sees_the_folder_dies_mid_file(make_app, tmp_path):
    start_ms = (int(time.time()) // 86_400 - 4) * 86_400_000
    files = resource_files(1, 12_000, start_ms, files=2, keys=5000)
    events = list(measurements(1, 10_000, start_ms, keys=5500))
    app = make_app(jobs="enrichment", **OUTPUTS_OFF)
    app.faust = [sys.executable, dying.__file__, "-A", "adflow"]
    app.send_lines("measurement", events[:5000], partitions=3)
    blind, seeing = app.worker(wait=False), app.worker(resource_dir=tmp_path)
    until(lambda: len(blind.wait_ready().get("/api/status")["status"]["workers"]) == 2)
    until_equal(lambda: status(blind)["events"]["waiting"], 5000)

    for name, lines in files.items():
        write_file(tmp_path, name, [f"a bad line of {name}", *lines])
    assert seeing.wait() == -signal.SIGKILL
    seeing.start(wait=False)
    app.send_lines("measurement", events[5000:])

    def enriched():
        return as_rejoin(app.topics.read(app.topic("enriched")))

    expected = rejoin(events, files)
    matched = {record: count for record, count in expected.items() if record[2]}
    until_equal(lambda: status(blind)["events"]["matched"], sum(matched.values()))
    until_equal(enriched, matched)
    rejects = map(json.loads, app.topics.read(f"{app.id}-rejects"))
    assert [(reject["topic"], reject["line"]) for reject in rejects] == [(name, 1) for name in files]
    assert status(blind)["files"] == [
        {"file": name, "state": "loaded", "rows": 12_000, "rejected": 1} for name in files
    ]

    # The events with no match outlive every worker. While their topic cannot be had, they stall no click.
    for worker in app.workers:
        worker.stop()
    # Kafka will not create a topic whose name differs from another's only by "." and "_".
    impossible = app.topic("enriched").replace(".", "_")
    app.send("click", [f"{start_ms},河北,石家庄,1,12"])
    last = app.worker(jobs="clicks,enrichment", join_wait=1, enriched_topic=impossible)
    until_equal(lambda: last.get("/api/ledger")["ledger"]["valid"], 1)
    assert status(last)["events"]["waiting"] == len(events) - sum(matched.values()) > 0
    last.stop()
    last = app.worker(join_wait=1)
    until_equal(lambda: status(last)["events"]["waiting"], 0)
    until_equal(enriched, expected)


def test_campaign_names_are_added_to_clicks_while_they_are_counted(make_app, tmp_path):
    app = make_app(
        jobs="clicks,enrichment",
        resource_dir=tmp_path,
        measurement_fields="time,province,city,user,key",
        resource_fields="key,campaign,time",
        **OUTPUTS_OFF,
    )
    now_ms = int(time.time()) * 1000
    day = datetime.fromtimestamp(now_ms / 1000, UTC).date()
    write_file(tmp_path, f"campaigns-{day}.csv", [f"12,夏季促销 2,{day}"])
    app.send("click", [f"{now_ms},河北,石家庄,007,12"] * 3)
    worker = app.worker(measurement_topic=app.topic("click"))
    until_equal(lambda: status(worker)["events"]["matched"], 3)
    record = {
        "int_id": "12",
        "rsrp": None,
        "enodeb_id": None,
        "mro_timestamp": now_ms,
        "res_timestamp": now_ms - now_ms % 86_400_000,
        "province": "河北",
        "city": "石家庄",
        "user": "007",
        "campaign": "夏季促销 2",
    }
    until_equal(lambda: list(map(json.loads, app.topics.read(app.topic("enriched")))), [record] * 3)
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 3)
