"""Resource rows lie in sorted blocks, which no answer shows."""

import asyncio
import json
from collections import defaultdict
from random import Random

import pytest

from adflow.engine.channel import Channel
from adflow.engine.queries.builtin import table_get, table_scan
from adflow.engine.state.table import shard_of
from tests.jobs.enrichment.rig import DAY_MS, START_MS, Rig
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin
from tests.moving.drivers import migrate, repartition

DAY = "2020-08-15"


def scan(rig, name, *prefix):
    rows, cursor = [], None
    while True:
        answer = asyncio.run(table_scan(rig, name=name, prefix=prefix, limit=40, cursor=cursor))
        rows += [(*row["key"].values(), row["value"]) for row in answer["rows"]]
        if not (cursor := answer["next"]):
            return rows


@pytest.mark.parametrize("seed", range(6))
def test_events_and_the_table_are_right_at_every_step_of_a_merge(seed, monkeypatch):
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", 70)
    monkeypatch.setattr("adflow.engine.state.blocks._SCAN_LINES", 50)
    monkeypatch.setattr("adflow.jobs.enrichment.runs._BLOCKS_AT_ONCE", 20)
    random, files, versions = Random(seed), {}, defaultdict(dict)
    keys = random.choice([3, 150])
    with Rig(partitions=2, join_wait=0) as rig:
        for name in random.choices("ab", k=5):
            rows = [
                (str(random.randrange(keys)), str(random.random()), START_MS + random.randrange(90) * 60_000)
                for _ in range(random.choice([20, 600]))
            ]
            lines = [",".join(map(str, row)) for row in rows]
            files.setdefault(name, []).extend(lines)
            for key, value, time in rows:
                if name >= versions[key].get(time, [0, ""])[1]:
                    versions[key][time] = [time, name, value]
            for message in rig.messages(name, lines, page_lines=150):
                rig.post(message)
                rig.step()
            for turn in range(3):
                events = list(measurements(turn, 100, START_MS, days=0.1, keys=keys + 1))
                rig.records.clear()
                rig.queue_events(events)
                rig.step()
                assert as_rejoin(rig.records) == rejoin(events, files)
                random.choice([rig.restart, lambda: repartition(rig, random.randint(1, 3)), rig.step])()
            shown = [(DAY, key, sorted(versions[key].values())) for key in sorted(versions)]
            assert scan(rig, "resources") == shown
        [row] = asyncio.run(table_get(rig, name="resources", key=shown[1][:2]))["rows"]
        assert row["value"] == shown[1][2]
        rig.events(*events)
        assert {key.split("\t")[1] for key, _ in rig.stored("resource_blocks")} == {"main"}
        assert scan(rig, "resources", DAY) == shown


def test_a_file_that_is_read_again_takes_no_more_room():
    lines = [f"{key},1,{START_MS}" for key in range(500)]
    with Rig(partitions=1) as rig:
        sizes = set()
        for value in range(3):
            rig.load("a.csv", *lines, f"x,{value},{START_MS}")
            sizes.add(sum(row["bytes"] + 1 for _, row in rig.stored("resource_blocks")))
        assert len(sizes) == 1


@pytest.mark.parametrize("from_format", [1, 2])
def test_the_rows_and_messages_of_earlier_formats_are_taken_over(from_format):
    noon = START_MS + DAY_MS // 2
    rows = {
        ("day_marks", f"join\t{DAY}"): "open",
        ("day_marks", "join\t2020-08-14"): "closed",
        ("resources", f"{DAY}\t1"): [[noon - 5, "b", "early"], [noon, "b", None, {"owner": 'A "B"'}]],
        ("resources", f"{DAY}\t2"): {"spans": [noon >> 20]},
        ("resources", f"{DAY}\t2\t{noon >> 20}"): [[noon, "b", "parted"]],
        ("resources", f"{DAY}\t3"): [[noon, "b", "replaced"]],
        ("last_resources", "2020-08-14\t4"): [START_MS - 1, "a", "yesterday"],
    }
    with Rig(partitions=2, join_wait=0) as rig:
        for (name, key), value in rows.items():
            for index, shard in rig.shards.items():
                if name == "day_marks" or index == shard_of(key.split("\t")[1], 2):
                    shard.rows(rig.topology.tables[name]).put(key, value)
        sent = [["3", [noon, "b", "z"]], ["3", [noon, "b", "sent"]], ["3", [noon, "a", "loses"]]]
        rig.send(Channel("join", "rows"), shard_of("3", 2), sent, DAY)
        items = [[1, ["5", "paged", noon, {"owner": "C"}]], [2, None, "bad_time", "soon", "eA=="]]
        file = {"name": "c", "digest": "d"}
        for kind, item in {
            "begin": {"stamp": ""},
            "pages": {"after": 0, "line": 2, "items": items},
            "end": {"line": 2},
        }.items():
            rig.post((Channel("load_resources", kind), file | item))
        rig.send(Channel("join", "events"), shard_of("2", 2), [["2", -8.5, noon, {"user": "u"}]], DAY)
        migrate(rig, from_format)
        rig.settle()
        expected = {"int_id": "2", "rsrp": -8.5, "enodeb_id": "parted", "user": "u"}
        assert json.loads(rig.records.pop()) == expected | {"mro_timestamp": noon, "res_timestamp": noon}

        assert scan(rig, "resources") == [
            (DAY, "1", rows["resources", f"{DAY}\t1"]),
            (DAY, "2", [[noon, "b", "parted"]]),
            (DAY, "3", [[noon, "b", "sent"]]),
            (DAY, "5", [[noon, "c", "paged", {"owner": "C"}]]),
        ]
        assert scan(rig, "last_resources") == [("2020-08-14", "4", [START_MS - 1, "a", "yesterday"])]
        assert [(reject["line"], reject["value"]) for reject in rig.rejects] == [(2, "x")]
        for key, value in enumerate([None, "parted", "sent", "yesterday", "paged"], 1):
            rig.events(f"{key},-85,{noon}")
            assert rig.take() == [value]
        for name in ("resources", "last_resources"):
            assert not any(any(shard.rows(rig.topology.tables[name]).scan()) for shard in rig.shards.values())
