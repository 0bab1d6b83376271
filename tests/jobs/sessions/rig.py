"""The session job on the in-process driver."""

import json

from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.jobs.sessions.agents import build as session_job
from adflow.jobs.sessions.answer import run_task
from adflow.jobs.sessions.task import parse_task
from adflow.settings import Settings
from tests.jobs.sessions.generate import START_MS

NOW_MS = START_MS + 10 * 86_400_000


async def _ignore(done):
    pass


class Rig(Driver):
    def __init__(self, **given):
        settings = Settings(**given)
        self.rejects = []
        super().__init__(Topology(settings, [session_job(settings)]), NOW_MS, self._keep_rejects)

    def _keep_rejects(self, output):
        self.rejects += [json.loads(value) for _, value in output.records]

    def _put(self, stage, records, partition):
        values = [(record if isinstance(record, str) else record.line()).encode() for record in records]
        layout = Layout(self.topology.stages[stage].source.schema, self.settings)
        self.feed(stage, layout.parse(stage, partition, range(len(values)), values, self.now_ms()))

    def act(self, actions, partition=0):
        self._put("route_actions", actions, partition)

    def introduce(self, profiles, partition=0):
        self._put("route_profiles", profiles, partition)

    async def answer(self, on_progress=_ignore, task_id="t", **task):
        self.settle()
        return await run_task(self, task_id, parse_task(json.dumps(task)), on_progress)

    def stored(self, table):
        return [row for shard in self.shards for row in self.view(shard).rows(table).scan()]

    def shown(self, table, *prefix, after=""):
        """What `adflow table scan` gives."""
        return [row for shard in self.shards for row in self.view(shard).inspect(table, prefix, after)]
