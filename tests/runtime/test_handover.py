"""Warm-ups, restarts and standbys, with a state that counts as large."""

import re
import shutil

import pytest

from tests.chaos.traps import rig_workers
from tests.runtime.clicks import answer, clicks, expect, status
from tests.support import until, until_equal


class Stream:
    """An app whose workers call a folder warm only if it lacks under 200 offsets of a shard."""

    def __init__(self, app, **variables):
        self.app, self.sent = app, 0
        self._env = rig_workers(app) | {"CHAOS_WARM_OFFSETS": "400", **variables}
        # The sums of a thousand ads take far more offsets than that.
        self.send(3000)

    def send(self, count):
        self.app.send_lines("click", [clicks(1, user=self.sent + n, ad=n % 1000)[0] for n in range(count)])
        self.sent += count

    def worker(self, **settings):
        return self.app.worker(wait=False, env=self._env, **settings)

    def until_shared(self, *workers):
        def step():
            self.send(20)
            return all(worker.is_ready() and len(status(worker)["shards"]) == 1 for worker in workers)

        until(step)

    def check(self, worker):
        """The ledger adds up, and every earlier user's row is there: 100 more clicks ban each of these."""
        expect(worker, self.sent)
        for user in range(8):
            self.app.send_lines("click", clicks(100, user=user, ad=user))
        expect(worker, self.sent - 8, invalid=8 * 101)


def readies(worker):
    return re.findall(r"Ready, with partitions: ([\w, ]+)", worker.log)


def test_a_new_worker_warms_up_first_and_its_shard_waits_for_its_restart(click_app):
    stream = Stream(click_app(partitions=2, restart_wait=300), CHAOS_KEEP_UNWANTED_S="0")
    first = stream.worker().wait_ready()
    expect(first, stream.sent)
    second = stream.worker()
    stream.until_shared(first, second)
    [moved], [kept] = status(second)["shards"], status(first)["shards"]
    assert readies(second) == ["none", str(moved)]
    assert f"Keeping copies of partitions: {moved}" in second.log
    until(lambda: not (first.datadir / f"v1/tables/shard-{moved}").exists())

    assert second.stop() == 0
    words = f"partition(s) {moved}, which wait up to 300 s for the worker"
    for path in ("/readyz", "/api/ledger"):
        until(lambda: answer(first, path)[0] == 503 and words in answer(first, path)[1])  # noqa: B023
    shown = stream.app.run("status").stdout
    assert words in shown
    assert "Not ready." in shown
    stream.send(500)
    second.start(wait=False)
    stream.until_shared(first, second)
    assert status(first)["shards"] == [kept]
    assert not (first.datadir / f"v1/tables/shard-{moved}").exists()
    stream.check(second)


@pytest.mark.slow
def test_a_standby_takes_over_without_waiting_and_with_none_the_wait_ends(click_app):
    stream = Stream(click_app(partitions=2))
    first, second = stream.worker(restart_wait=2), stream.worker(restart_wait=300, standbys=1)
    stream.until_shared(first, second)
    expect(first, stream.sent)
    [shard] = status(first)["shards"]
    until_equal(lambda: status(second)["copies"], {str(shard): 0})
    assert "\nadflow_copy_lag_records 0.0\n" in answer(second, "/metrics")[1]
    assert f"keeps copies of partition(s) {shard}" in stream.app.run("status").stdout
    first.kill()
    stream.send(500)
    expect(second, stream.sent)
    assert "which wait" not in second.log

    # With the second worker goes the wish for standbys, and its long wait.
    assert second.stop() == 0
    shutil.rmtree(first.datadir)
    first.start()
    third = stream.worker(restart_wait=2)
    stream.until_shared(first, third)
    assert first.stop() == 0
    stream.check(third)
    assert "which wait up to 2 s" in third.log
