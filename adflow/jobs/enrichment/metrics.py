"""The enrichment job's metrics."""

from adflow.jobs.enrichment.status import event_counts
from adflow.web.metrics import ShardGauge

METRICS = [
    ShardGauge(
        "adflow_join_waiting_events",
        "Events that wait for a file.",
        lambda view: event_counts(view)["waiting"],
    )
]
