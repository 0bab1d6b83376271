"""Every Prometheus metric. A worker gives those of its own shards, so scrape them all and sum."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import chain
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
from adflow.registry import OWN_INPUTS, declared
from adflow.runtime.worker import Worker
from adflow.web.cluster import read_shard
from adflow.web.responses import unless_abandoned
from adflow.web.route import LOOKUPS

_STARTED_S = time.time()


class Definition(NamedTuple):
    kind: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str


class ShardGauge(NamedTuple):
    """A job's metric. It is read from each shard at every scrape, so it should read only a few rows."""

    name: str
    help: str
    # Gives a number or, if there is a label, a number for each of the label's values.
    read: Callable[[View], float | Mapping[str, float]]
    label: str | None = None


class WorkerMetric(NamedTuple):
    """A job's metric that belongs to no shard. It is read on the web server's loop, and must not wait."""

    name: str
    help: str
    # Gives a number for each of the label's values, or with no label for "". A worker may have none.
    read: Callable[[Worker], Mapping[str, float]]
    label: str | None = None


# Prometheus keeps the label `job` for itself, so adflow's jobs are labelled `input`. A number that is stored
# with a shard has the label `partition`, because a worker's total would leap at each rebalance.
_STORED = ("partition", "input")
_SHARED = {
    "adflow_records_read_total": Definition("counter", _STORED, "Input records read."),
    "adflow_records_rejected_total": Definition("counter", _STORED, "Input records rejected."),
    "adflow_records_skipped_total": Definition("counter", _STORED, "Input records left out on purpose."),
    "adflow_records_duplicate_total": Definition("counter", _STORED, "Input records that were resends."),
    "adflow_records_removed_total": Definition("counter", _STORED, "Records that `days clear` removed."),
    "adflow_records_lost_total": Definition("counter", _STORED, "Records that Kafka deleted unread."),
    "adflow_records_truncated_total": Definition("counter", _STORED, "Counted offsets that Kafka then lost."),
    "adflow_rejects": Definition("gauge", (*_STORED, "reason"), "Rejects by reason, less those replayed."),
    "adflow_lag_records": Definition("gauge", ("topic",), "Records in Kafka that are not yet read."),
    "adflow_topic_stalled": Definition(
        "gauge", ("topic",), "1 while an open transaction holds records back."
    ),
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
    "adflow_copy_lag_records": Definition("gauge", (), "Records that this worker's warm copies lack."),
    "adflow_restarts_total": Definition(
        "counter", (), "Times that the worker restarted its work after a failure."
    ),
    "adflow_paused": Definition("gauge", ("input",), "1 while a job cannot read its topic."),
    "adflow_warnings": Definition("gauge", (), "Warnings that `adflow status` shows for this worker."),
    "adflow_ready": Definition("gauge", (), "1 when /readyz passes."),
}

# The metric's name, its value, and its labels' values.
Sample = tuple[str, float, *tuple[str, ...]]


@cache
def _job_metrics() -> list[ShardGauge | WorkerMetric]:
    return list(chain.from_iterable(declared("metrics", "METRICS").values()))


def definitions() -> dict[str, Definition]:
    """Every metric by its name: those that all jobs share, and those that the jobs declare."""
    found = dict(_SHARED)
    for metric in _job_metrics():
        labels = filter(None, ["partition" if isinstance(metric, ShardGauge) else None, metric.label])
        kind: Literal["counter", "gauge"] = "counter" if metric.name.endswith("_total") else "gauge"
        found[metric.name] = Definition(kind, tuple(labels), metric.help)
    return found


async def serve_metrics(worker: Worker, request: web.Request) -> web.Response:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Samples(await unless_abandoned(request, _read_samples(worker))))
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _read_samples(worker: Worker) -> list[Sample]:
    async with LOOKUPS.slot():
        status = worker.status()
        samples = list(_worker_samples(worker, status))
        for shard in status["shards"]:
            # A shard that is being restored or has just left gives no numbers, rather than low ones.
            with suppress(UnavailableError, DbClosedError):
                read = partial(_shard_samples, worker.topology)
                samples += await read_shard(worker, shard, read, set(), scans=False)
        return samples


class _Samples(Collector):
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def collect(self) -> list[Metric]:
        metrics = definitions()
        families = {
            name: Metric(name.removesuffix("_total"), metric.help, metric.kind)
            for name, metric in metrics.items()
        }
        for name, value, *labels in self._samples:
            families[name].add_sample(name, dict(zip(metrics[name].labels, labels, strict=True)), value)
        return list(families.values())


def _worker_samples(worker: Worker, status: dict[str, Any]) -> Iterator[Sample]:
    yield "adflow_ready", worker.problem("ready") is None
    yield "adflow_warnings", len(status["warnings"])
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
    yield "adflow_copy_lag_records", sum(status["copies"].values())
    for topic, lag in status["lag"].items():
        yield "adflow_lag_records", lag, topic
        yield "adflow_topic_stalled", f"{topic}: open transaction" in status["warnings"], topic
    for job in worker.settings.jobs:
        yield "adflow_paused", job in status["paused"], job
    for sink, note in status["notes"].get("sinks", {}).items():
        yield "adflow_sink_delay_seconds", note["delay_s"], sink
        yield "adflow_sink_lag_records", note["behind"], sink
        yield "adflow_sink_up", note["state"] != "failing", sink
    for metric in _job_metrics():
        for value, number in metric.read(worker).items() if isinstance(metric, WorkerMetric) else ():
            yield (metric.name, number, value) if metric.label else (metric.name, number)


def _shard_samples(topology: Topology, view: View) -> list[Sample]:
    partition = str(view.shard.index)
    samples: list[Sample] = []
    for gauge in (metric for metric in _job_metrics() if isinstance(metric, ShardGauge)):
        if isinstance(found := gauge.read(view), Mapping):
            samples += [(gauge.name, number, partition, value) for value, number in found.items()]
        else:
            samples.append((gauge.name, found, partition))
    intakes, inputs = dict(view.rows(INTAKE).scan()), dict[str, list[Any]]()
    for name, job in topology.jobs.items():
        for stage in (stage for stage in job.stages if stage.source or stage.name not in OWN_INPUTS):
            own = inputs.setdefault(stage.name if stage.name in OWN_INPUTS else name, [])
            own += [intakes[stage.name]] if stage.name in intakes else []
    for name, own in inputs.items():
        for counter in ("read", "rejected", "skipped", "duplicate", "removed", "lost", "truncated"):
            total = sum(intake.get(counter, 0) for intake in own)
            if counter == "rejected":  # A replay lowers the stored number, but a counter must never fall.
                total += sum(intake["replayed"] for intake in own)
            samples.append((f"adflow_records_{counter}_total", total, partition, name))
        reasons = sum((Counter(intake["reasons"]) for intake in own), Counter())
        samples += [("adflow_rejects", count, partition, name, reason) for reason, count in reasons.items()]
    return samples
