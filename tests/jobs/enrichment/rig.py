"""The enrichment job on the driver, with files and events given as lines."""

import asyncio
import json
from datetime import datetime
from hashlib import sha256

from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.jobs.enrichment.agents import build as enrichment_job
from adflow.jobs.enrichment.agents import enrichment
from adflow.jobs.enrichment.layouts import measurement_schema, resource_schema
from adflow.jobs.enrichment.loading import FILE_BEGIN, FILE_END, FILE_PAGES, LOADING_SHARD, cut_pages
from adflow.settings import Settings

DAY_MS = 86_400_000
START_MS = 1_597_449_600_000  # 2020-08-15 UTC
WAIT_MS = 900_000


def ms(time):
    return int(datetime.fromisoformat(f"{time}Z").timestamp() * 1000)


def topology(**values):
    settings = Settings(**values)
    return Topology(settings, [enrichment_job(settings)])


class Rig(Driver):
    def __init__(self, now_ms=START_MS + 10 * DAY_MS, **settings):
        self.records, self.rejects = [], []
        super().__init__(topology(**settings), now_ms, self._collect)

    def queue_events(self, lines, partition=0, timestamps=None):
        chunk = self._parse(measurement_schema(self.settings), partition, 0, lines, timestamps)
        self.feed("route_events", chunk)

    def events(self, *lines):
        self.queue_events(lines)
        self.settle()

    def messages(self, name, lines, page_lines=1000):
        """What a sender of the file sends, as (channel, item)."""
        schema = resource_schema(self.settings)
        digest = sha256(repr(lines).encode()).hexdigest()
        starts = range(0, len(lines), page_lines)
        chunks = (self._parse(schema, None, at + 1, lines[at : at + page_lines]) for at in starts)
        return [
            (FILE_BEGIN, {"name": name, "digest": digest, "stamp": ""}),
            *((FILE_PAGES, {"name": name, "digest": digest} | page) for page in cut_pages(chunks)),
            (FILE_END, {"name": name, "digest": digest, "line": len(lines)}),
        ]

    def post(self, *messages):
        for channel, item in messages:
            self.send(channel, LOADING_SHARD, [item])

    def load(self, name, *lines):
        self.post(*self.messages(name, lines))
        self.settle()

    def take(self, field="enodeb_id"):
        """One field of the records that have left since the last call."""
        records, self.records = self.records, []
        return [json.loads(record)[field] for record in records]

    def status(self):
        return asyncio.run(enrichment(self))

    def stored(self, name):
        """The table's rows as `adflow table` shows them."""
        return [row for shard in self.shards for row in self.view(shard).inspect(self.topology.tables[name])]

    def _parse(self, schema, partition, first, lines, timestamps=None):
        values = [line.encode() if isinstance(line, str) else line for line in lines]
        offsets = range(first, first + len(values))
        return Layout(schema, self.settings).parse("t", partition, offsets, values, self.now_ms(), timestamps)

    def _collect(self, output):
        if output.topic == self.settings.enriched_topic:
            self.records += [value for _, value in output.records]
        else:
            self.rejects += [json.loads(value) for _, value in output.records]
