"""adflow's workers as an engine."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import click
import orjson
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.drain import wait_at_rest
from benchmarks.harness.kafka import Admin
from benchmarks.harness.profile import profiled
from benchmarks.harness.rig import ADFLOW, Rig
from benchmarks.harness.watch import Sample, Watch
from benchmarks.recount import Recount
from benchmarks.scenarios.compare import compare_clicks, compare_outputs
from benchmarks.workloads import Rules, rules_file
from tests.support import App, Worker, until

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.05, 1
_TELL_S = 20
# How long results may stay wrong while the workers say that nothing is left to do.
_WRONG_S = 10
# A shorter run is a warm-up, and not worth a profile.
_PROFILED_RECORDS = 1000


class Workers:
    """`kind` names the input, as for App.topic."""

    def __init__(self, rig: Rig, app: App, kind: str, count: int = 1) -> None:
        self.app = app
        self.input_topic = app.topic(kind)
        self._rig = rig
        self._count = count

    @property
    def first(self) -> Worker:
        return self.app.workers[0]

    def launch(self) -> None:
        for _ in range(self._count):
            self.app.worker(wait=False)

    def wait_ready(self) -> None:
        for worker in self.app.workers:
            worker.wait_ready()
        until(self._have_equal_shares, what="every worker to hold its share of the partitions")

    def pids(self) -> list[int]:
        if not all(worker.running for worker in self.app.workers):
            raise RuntimeError("a worker has ended")
        return [worker.pid for worker in self.app.workers]

    def status(self) -> dict[str, Any]:
        return self.first.get("/api/status")["status"]

    def ask(self, *arguments: object) -> tuple[float, Any]:
        """The seconds that `adflow ARGUMENTS --json` takes, and its answer."""
        used, output = self._rig.run([*ADFLOW, *arguments, "--json"], self.app.env(url=self.first.url))
        return used["seconds"], orjson.loads(output)

    def _have_equal_shares(self) -> bool:
        status = self.status()
        shares = [len(worker["shards"]) for worker in status["workers"]]
        return status["ready"] and len(shares) == self._count and max(shares) - min(shares) <= 1


class ClickWorkers(Workers):
    """They are done when their ledger and their outputs say so, and the comparison that follows agrees."""

    def __init__(self, rig: Rig, app: App, count: int = 1, rules: Rules | None = None) -> None:
        super().__init__(rig, app, "click", count)
        self._rules = rules

    def wait_ready(self) -> None:
        super().wait_ready()
        if self._rules:
            request = {"text": rules_file(self._rules), "reason": "benchmark"}
            until(lambda: self.first.post("/api/rules", request)["judged"], what="the rules to be in force")

    def wait(self, expected: Recount, watch: Watch) -> Sample:
        due, wrong_since_s = expected.ledger(), None
        folder = self._rig.profiles if due["read"] > _PROFILED_RECORDS else None
        while True:
            with profiled(self.pids(), folder) if folder else nullcontext():
                self.wait_for_ledger(due)
                end = watch.sample()
            try:
                self._compare(expected)
            except AssertionError as error:
                # The clock runs on.
                wrong_since_s, folder = wrong_since_s or end.at_s, None
                if end.at_s - wrong_since_s >= min(_WRONG_S, self._rig.patience_s):
                    raise
                click.secho(f"  the workers seemed done, but: {error}", fg="yellow")
                time.sleep(0.2)
            else:
                return end

    def wait_for_ledger(self, due: dict[str, int]) -> None:
        """Return as soon as the ledger is this one, and the outputs have caught up.

        An answer costs the workers CPU, so it is asked for seldom until the end is near. Then it is asked
        for every 50 ms, or every 0.5% of the time so far.
        """
        began_s = changed_s = told_s = time.monotonic()
        last: dict[str, int] | None = None
        while True:
            self.pids()
            ledger = self._ledger(due) or last
            if ledger == due and self._outputs_are_level(due):
                return
            now_s, read = time.monotonic(), ledger["read"] if ledger else 0
            if ledger != last:
                last, changed_s = ledger, now_s
            is_wrong = ledger and ledger != due and read >= due["read"] and not ledger["in_flight"]
            if now_s - changed_s > min(self._rig.patience_s, _WRONG_S if is_wrong else float("inf")):
                what = "the outputs stay behind the ledger" if ledger == due else "ledger"
                raise AssertionError(f"{what}: got {ledger}, and the recount has {due}")
            if now_s - told_s > _TELL_S:
                told_s = now_s
                click.echo(f"    after {now_s - began_s:.0f} s: {ledger}")
            elapsed_s = now_s - began_s
            left_s = elapsed_s * (due["read"] - read) / max(read, 1)
            time.sleep(
                min(_LONGEST_POLL_S, max(_SHORTEST_POLL_S, elapsed_s / 200, min(left_s, elapsed_s) / 5))
            )

    def _ledger(self, due: dict[str, int]) -> dict[str, int] | None:
        """None while a worker is too busy to answer."""
        response = self.first.request("GET", "/api/ledger")
        if response.status != 200:
            return None
        ledger = response.json()["ledger"]
        return {name: ledger[name] for name in due}

    def _outputs_are_level(self, due: dict[str, int]) -> bool:
        if not self.app.redis_url:
            return True
        for worker in self.status()["workers"]:
            if any(sink["behind"] for sink in worker["notes"].get("sinks", {}).values()):
                return False
        if not self.app.mysql_url:
            return True
        # The status is as old as a worker's last write, so MySQL is asked too.
        sums = "SELECT COALESCE(SUM(click_count), 0), COALESCE(SUM(invalid_count), 0) FROM ad_stat"
        return self.app.sql(sums) == [(due["valid"], due["invalid"])]

    def _compare(self, expected: Recount) -> None:
        # The outputs come first, to leave them no time to catch up after the clock has stopped.
        if self.app.redis_url:
            compare_outputs(self.app, expected)
        compare_clicks(self.first, expected)


class JobWorker(Workers):
    """For a job that has no ledger. `compare` takes the worker and the expected results."""

    def __init__(self, rig: Rig, app: App, kind: str, compare: Callable[[Worker, Any], None]) -> None:
        super().__init__(rig, app, kind)
        self._compare = compare
        self._admin = Admin(app.topics.address)

    def wait(self, expected: Any, watch: Watch) -> Sample:
        return wait_at_rest(self._rig, self, watch, lambda: self._compare(self.first, expected))

    def progress(self) -> object:
        return self._admin.committed_ends([f"{self.app.id}-results", f"{self.app.id}-changelog"])


def records_read(worker: Worker) -> int:
    """By all jobs, on this worker's partitions."""
    families = text_string_to_metric_families(worker.request("GET", "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return int(sum(sample.value for sample in samples if sample.name == "adflow_records_read_total"))
