"""Every Prometheus metric. A worker gives those of its own shards, so scrape them all and sum."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from prometheus_client.registry import Collector
from rocksdict import DbClosedError

from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.engine.topology import Topology
from adflow.errors import UnavailableError
from adflow.jobs.clicks.tables import LEDGER, USERS
from adflow.jobs.enrichment.status import event_counts
from adflow.runtime.worker import Worker

_STARTED_S = time.time()


class Definition(NamedTuple):
    kind: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str


# Prometheus keeps the label `job` for itself, so adflow's jobs go by `input`. What is stored with a shard
# carries its `partition`, or a worker's total would leap at each rebalance.
_STORED = ("partition", "input")
METRICS = {
    "adflow_records_read_total": Definition("counter", _STORED, "Input records read."),
    "adflow_records_rejected_total": Definition("counter", _STORED, "Input records rejected."),
    "adflow_records_lost_total": Definition("counter", _STORED, "Records that Kafka deleted unread."),
    "adflow_rejects": Definition("gauge", (*_STORED, "reason"), "Rejects by reason, less those replayed."),
    "adflow_invalid_clicks": Definition("gauge", ("partition",), "Clicks refused or taken back."),
    "adflow_banned_users": Definition("gauge", ("partition",), "Users on the blacklist."),
    "adflow_join_waiting_events": Definition("gauge", ("partition",), "Events that wait for a file."),
    "adflow_lag_records": Definition("gauge", ("topic",), "Records in Kafka that are not yet read."),
    "adflow_input_delay_seconds": Definition("gauge", (), "All input older than this has been read."),
    "adflow_batches_total": Definition("counter", (), "Batches committed."),
    "adflow_batch_seconds_total": Definition("counter", (), "Time spent on batches, commits included."),
    "adflow_sink_delay_seconds": Definition("gauge", ("sink",), "The age of the oldest unwritten change."),
    "adflow_sink_lag_records": Definition("gauge", ("sink",), "Changes that are not yet written."),
    "adflow_sink_up": Definition("gauge", ("sink",), "0 while the output is failing."),
    "adflow_state_bytes": Definition("gauge", (), "The size of this worker's tables."),
    "adflow_partitions": Definition("gauge", (), "Partitions that this worker holds."),
    "adflow_app_partitions": Definition("gauge", (), "Partitions that the workers should hold between them."),
    "adflow_restore_remaining_records": Definition("gauge", (), "Changelog records left to restore."),
    "adflow_restarts_total": Definition("counter", (), "Times that the worker started afresh by itself."),
    "adflow_paused": Definition("gauge", ("input",), "1 while a job cannot read its topic."),
    "adflow_ready": Definition("gauge", (), "1 when /readyz passes."),
}

# The metric's name, its value, and its labels' values.
Sample = tuple[str, float, *tuple[str, ...]]


async def serve_metrics(worker: Worker, request: web.Request) -> web.Response:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_WorkerCollector(worker))
    body = await asyncio.to_thread(generate_latest, registry)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _WorkerCollector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> list[Metric]:
        worker, status = self._worker, self._worker.status()
        samples = list(_worker_samples(worker, status))
        for shard in status["shards"]:
            # A shard that is being restored or has just left gives no numbers, rather than low ones.
            with suppress(UnavailableError, DbClosedError):
                samples += list(_shard_samples(worker.view(shard), worker.topology))
        families = {
            name: Metric(name.removesuffix("_total"), metric.help, metric.kind)
            for name, metric in METRICS.items()
        }
        for name, value, *labels in samples:
            families[name].add_sample(name, dict(zip(METRICS[name].labels, labels, strict=True)), value)
        return list(families.values())


def _worker_samples(worker: Worker, status: dict[str, Any]) -> Iterator[Sample]:
    yield "adflow_ready", worker.problem("ready") is None
    yield "adflow_partitions", len(status["shards"])
    yield "adflow_app_partitions", worker.settings.partitions
    yield "adflow_state_bytes", status["state_bytes"]
    yield "adflow_restore_remaining_records", status["to_restore"]
    yield "adflow_restarts_total", status["restarts"]
    yield "adflow_batches_total", status["rounds"]
    yield "adflow_batch_seconds_total", status["round_seconds"]
    if status["shards"]:
        # A worker that starts into a backlog has never caught up, and is behind by its own age at least.
        caught_up_s = (status["caught_up_ms"] or 0) / 1000 or _STARTED_S
        yield "adflow_input_delay_seconds", max(0, time.time() - caught_up_s)
    for topic, lag in status["lag"].items():
        yield "adflow_lag_records", lag, topic
    for job in worker.settings.jobs:
        yield "adflow_paused", job in status["paused"], job
    for sink, note in status["notes"].get("sinks", {}).items():
        yield "adflow_sink_delay_seconds", note["delay_s"], sink
        yield "adflow_sink_lag_records", note["behind"], sink
        yield "adflow_sink_up", note["state"] != "failing", sink


def _shard_samples(view: View, topology: Topology) -> Iterator[Sample]:
    partition = str(view.shard.index)
    intakes = dict(view.rows(INTAKE).scan())
    for name, job in topology.jobs.items():
        own = [intakes[stage.name] for stage in job.stages if stage.name in intakes]
        yield "adflow_records_read_total", sum(intake["read"] for intake in own), partition, name
        rejected = sum(intake["rejected"] + intake["replayed"] for intake in own)
        yield "adflow_records_rejected_total", rejected, partition, name
        yield "adflow_records_lost_total", sum(intake["lost"] for intake in own), partition, name
        for reason, count in sum((Counter(intake["reasons"]) for intake in own), Counter()).items():
            yield "adflow_rejects", count, partition, name, reason
    yield "adflow_invalid_clicks", view.rows(LEDGER).get("screen", (0, 0))[1], partition
    yield (
        "adflow_banned_users",
        sum(bool(row["banned_from"]) for _, row in view.rows(USERS).scan()),
        partition,
    )
    yield "adflow_join_waiting_events", event_counts(view)["waiting"], partition
