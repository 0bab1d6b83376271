"""The folder watcher, on the driver and with its times shortened."""

import asyncio
import gzip
import logging
import os
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest

from adflow.errors import UnavailableError
from adflow.jobs.enrichment import watch
from adflow.jobs.enrichment.agents import resource_files
from adflow.settings import Settings
from tests.formats.saving import as_csv, as_json, as_parquet, as_zip
from tests.jobs.enrichment.rig import DAY_MS, START_MS, Rig, topology
from tests.jobs.enrichment.workload import write_file

EVENT = "7,-85,2020-08-15 12:00:00"
MANY_ROWS = [f"{key},1,{START_MS}" for key in range(25_000)]


def row(enodeb_id):
    return f"7,{enodeb_id},2020-08-15 06:00:00"


class Worker:
    """The context of a worker whose messages the driver handles at once."""

    def __init__(self, rig, shard=0):
        self.settings, self.shards, self.view, self.notes = rig.settings, [shard], rig.view, {}
        self.sent, self.pages = [], []
        self.on_send = lambda kind: None
        self._rig = rig

    async def send(self, channel, shard, items):
        kind = channel.kind
        self.on_send(kind)
        self.sent.append(kind)
        self.pages += [item["line"] for item in items if kind == "pages"]
        self._rig.send(channel, shard, items)
        self._rig.settle()

    @asynccontextmanager
    async def watching(self, folder):
        task = asyncio.create_task(watch.Watcher(self.settings, folder).run(self))
        try:
            yield self
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def look(self, seconds=20):
        """Let that much time pass for the watcher, which looks once a second."""
        for _ in range(seconds):
            self.notes.clear()
            await until(lambda: self.notes)
            Clock.now_s += 1


class Clock:
    now_s = 0
    time = time.time

    @classmethod
    def monotonic(cls):
        return cls.now_s


async def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.001)


@pytest.fixture(autouse=True)
def _hand_moved_clock(monkeypatch):
    monkeypatch.setattr(watch, "time", Clock)
    monkeypatch.setattr(watch, "_POLL_S", 0.001)


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


def states(rig):
    return {name: (e["state"], e["rows"], e["rejected"]) for name, e in resource_files(rig.view(0)).items()}


def test_nothing_is_watched_without_a_folder_or_without_the_job(tmp_path):
    assert len(watch.watchers(Settings(resource_dir=tmp_path))) == 1
    assert watch.watchers(Settings(resource_dir=tmp_path, jobs="clicks")) == []
    assert watch.watchers(Settings()) == []


async def test_a_file_loads_once_it_has_held_for_five_seconds(rig, tmp_path):
    for name in (".a.csv", "a.csv.tmp"):
        (tmp_path / name).write_text(row(0))
    os.mkfifo(tmp_path / "pipe")
    async with Worker(rig).watching(tmp_path) as worker:
        for enodeb_id in range(3):
            with (tmp_path / "a.csv").open("a") as file:
                print(row(enodeb_id), file=file)
            await worker.look(4)
            assert worker.sent == []
        await worker.look(4)
    assert states(rig) == {"a.csv": ("loaded", 3, 0)}


async def test_every_row_of_an_archive_a_document_and_a_spark_folder_loads(rig, tmp_path):
    def record(key):
        return {"int_id": key, "enodeb_id": f"e{key}", "time": "2020-08-15 06:00:00"}

    parts = {
        "a.zip": as_zip({"1.csv": as_csv([record(1)]), "2.csv": as_csv([record(2)])}),
        "b.json": as_json([record(key) for key in range(3, 1503)]),
        "day/_SUCCESS": b"{}",
        "day/enodeb_id=x/part-0": as_parquet([{"int_id": 0, "time": "2020-08-15 06:00:00"}]),
        "old/c.csv": as_csv([record(1503)]),
    }
    for name, content in parts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
    rows = {"a.zip": 2, "b.json": 1500, "day/enodeb_id=x/part-0": 1}
    assert states(rig) == {name: ("loaded", count, 0) for name, count in rows.items()}
    for key, enodeb_id in [(0, "x"), (2, "e2"), (1502, "e1502")]:
        rig.events(f"{key},-85,2020-08-15 12:00:00")
        assert rig.take() == [enodeb_id]


async def test_files_that_come_together_load_together(rig, tmp_path):
    rig.events(EVENT)
    async with Worker(rig).watching(tmp_path) as worker:
        write_file(tmp_path, "a.csv", [row(1)])
        await worker.look(3)
        write_file(tmp_path, "b.csv", [row(2)])
        await worker.look()
    assert rig.take() == ["2"]


async def test_a_restart_a_touch_and_a_deletion_change_nothing_but_new_content_does(rig, tmp_path):
    write_file(tmp_path, "a.csv", [row(1)])
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
        write_file(tmp_path, "a.csv", [row(1)])
        await worker.look()
        assert worker.sent == []
        write_file(tmp_path, "a.csv", [row(2)])
        await worker.look()
        (tmp_path / "a.csv").unlink()
        await worker.look()
    rig.events(EVENT)
    assert rig.take() == ["2"]


@pytest.mark.parametrize(("shards", "senders"), [([0, 1, 3], [True, False, False]), ([3], [True])])
async def test_one_of_the_workers_that_see_the_folder_sends_a_file(rig, tmp_path, shards, senders):
    write_file(tmp_path, "a.csv", [row(1)])
    workers = [Worker(rig, shard) for shard in shards]
    async with AsyncExitStack() as stack:
        for worker in workers:
            await stack.enter_async_context(worker.watching(tmp_path))
        await workers[0].look()
    assert [bool(worker.sent) for worker in workers] == senders
    assert states(rig) == {"a.csv": ("loaded", 1, 0)}


async def test_an_outage_in_the_middle_of_a_file_resumes_where_it_was(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("adflow.jobs.enrichment.loading._PAGE_BYTES", 100_000)
    write_file(tmp_path, "a.csv", ["bad", *MANY_ROWS])
    worker = Worker(rig)

    def fail_once(kind):
        if worker.sent == ["begin", "pages"] and kind == "pages":
            raise UnavailableError("Kafka is down")

    worker.on_send = fail_once
    async with worker.watching(tmp_path):
        await worker.look()
    assert worker.sent[:4] == ["begin", "pages", "begin", "pages"]
    assert len(set(worker.pages)) == len(worker.pages) > 2
    assert (states(rig), len(rig.rejects)) == ({"a.csv": ("loaded", 25_000, 1)}, 1)


async def test_a_file_that_changes_as_it_is_about_to_be_read_waits_again(rig, tmp_path):
    write_file(tmp_path, "a.csv", [row(1)])
    worker = Worker(rig)
    worker.on_send = lambda _: worker.sent or (tmp_path / "a.csv").write_text(f"{row(2)}\n{row(3)}")
    async with worker.watching(tmp_path):
        await worker.look()
    assert worker.sent == ["begin", "end", "begin", "pages", "end"]
    assert states(rig) == {"a.csv": ("loaded", 2, 0)}


async def test_a_file_that_was_read_as_it_settled_and_then_grows_loads_only_whole(rig, tmp_path):
    (tmp_path / "a.csv").write_text(f"{row(1)}\n7,2")
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look(4)
        with (tmp_path / "a.csv").open("a") as file:
            print("2,2020-08-15 06:00:00", file=file)
        await worker.look()
    rig.events(EVENT)
    assert (rig.take(), states(rig), rig.rejects) == (["22"], {"a.csv": ("loaded", 2, 0)}, [])


async def test_an_unusable_file_or_folder_is_reported_once_and_stops_no_other(rig, tmp_path, caplog):
    folder = tmp_path / "later"
    async with Worker(rig).watching(folder) as worker:
        await worker.look()
        assert "ADFLOW_RESOURCE_DIR" in worker.notes["resources"]["problems"][0]
        folder.mkdir()
        (folder / "a.xlsx").write_bytes(b"PK\x03\x04")
        (folder / os.fsdecode(b"b\n\xb1.gz")).write_bytes(gzip.compress(row(1).encode()))
        rig.events(EVENT)
        await worker.look()
        [problem] = worker.notes["resources"]["problems"]
    assert "a.xlsx is a damaged or unfinished zip or workbook" in problem
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 2
    assert rig.take() == ["1"]


async def test_corrected_settings_read_a_file_again_unless_its_days_are_final(rig, tmp_path, caplog):
    (tmp_path / "a.csv").write_text(row("基站"), encoding="gbk")
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
    assert "MOST OF a.csv WAS REJECTED" in caplog.text
    assert "ADFLOW_RESOURCE_ENCODING" in caplog.text
    rig.restart(topology(resource_encoding="gbk"))
    rig.events(EVENT)
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
    assert rig.take() == ["基站"]
    rig.advance(3 * DAY_MS)
    rig.restart(topology(resource_encoding="gb18030"))
    async with Worker(rig).watching(tmp_path) as worker:
        await worker.look()
    assert worker.sent == []
