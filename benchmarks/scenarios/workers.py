"""adflow's workers as an engine."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import Admin
from benchmarks.scenarios.compare import compare_outputs
from benchmarks.workloads import rules_file
from tests.support import App, Worker, until

_SINK_POLL_S = 0.25


class Workers:
    """`kind` names the input, as for App.topic. `compare` takes a worker and the expected results."""

    def __init__(
        self,
        app: App,
        kind: str,
        compare: Callable[[Worker, Any], None],
        count: int = 1,
        rules: tuple[str, ...] = (),
    ) -> None:
        self._rules = rules
        self.app = app
        self.input_topic = app.topic(kind)
        self.counts_topic = f"{app.id}-results"
        self._compare = compare
        self._count = count
        self._admin = Admin(app.topics.address)
        self._sink_rows: list[int] = []
        self._sinks_asked_s = 0.0

    @property
    def first(self) -> Worker:
        return self.app.workers[0]

    def launch(self) -> None:
        for _ in range(self._count):
            self.app.worker(wait=False)

    def wait_ready(self) -> None:
        for worker in self.app.workers:
            worker.wait_ready()
        until(self._all_have_work, what="every worker to hold partitions")
        if self._rules:
            request = {"text": rules_file(self._rules), "reason": "benchmark"}
            until(lambda: self.first.post("/api/rules", request)["judged"], what="the rules to be in force")

    def pids(self) -> list[int]:
        if not all(worker.running for worker in self.app.workers):
            raise RuntimeError("a worker has ended")
        return [worker.pid for worker in self.app.workers]

    def progress(self) -> object:
        # Answering costs the worker a little, so it is asked less often than Kafka.
        if self.app.redis_url and time.monotonic() - self._sinks_asked_s > _SINK_POLL_S:
            self._sink_rows = [sink["rows"] for sink in self._sinks()]
            self._sinks_asked_s = time.monotonic()
        return self._admin.committed_ends([self.counts_topic, f"{self.app.id}-changelog"]), self._sink_rows

    def check(self, expected: Any) -> None:
        if self.app.redis_url:
            require_equal("changes that the outputs lack", sum(sink["behind"] for sink in self._sinks()), 0)
        self._compare(self.first, expected)
        if self.app.redis_url:
            compare_outputs(self.app, expected)

    def state_mib(self) -> float:
        return sum(worker["state_bytes"] for worker in self.status()["workers"]) / 2**20

    def status(self) -> dict[str, Any]:
        return self.first.get("/api/status")["status"]

    def _all_have_work(self) -> bool:
        status = self.status()
        return status["ready"] and sum(bool(worker["shards"]) for worker in status["workers"]) == self._count

    def _sinks(self) -> list[dict[str, Any]]:
        workers = self.status()["workers"]
        return [sink for worker in workers for sink in worker.get("notes", {}).get("sinks", {}).values()]


def records_read(worker: Worker) -> int:
    """By all jobs, on this worker's partitions."""
    families = text_string_to_metric_families(worker.request("GET", "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "adflow_records_read_total"))
