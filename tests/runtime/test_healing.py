"""What a lone worker does about a failure, and what its probes say. The fault harness has the rest."""

import shutil

import pytest

from tests.chaos.traps import rig_workers, set_trap, spring_trap
from tests.runtime.clicks import answer, clicks, expect, status
from tests.support import free_port, until, until_equal


def test_it_waits_for_kafka_for_ever_healthy_but_not_ready_and_stops_cleanly(click_app):
    worker = click_app().worker(wait=False, kafka=f"127.0.0.1:{free_port()}")
    until_equal(lambda: answer(worker, "/healthz"), (200, "ok"))
    until(lambda: status(worker)["restarts"] > 4)
    code, text = answer(worker, "/readyz")
    assert code == 503
    assert "cannot reach Kafka" in text
    assert worker.stop() == 0
    assert worker.log.count("cannot reach Kafka") == 1
    assert "ERROR" not in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.slow
def test_a_failure_that_repeats_ends_the_worker_and_a_stuck_one_fails_its_probes(click_app):
    app = click_app()
    app.send("click", clicks(100))
    worker = app.worker(env=rig_workers(app))
    expect(worker, 100)

    set_trap(worker, "agent raise again")
    app.send("click", clicks(5, user="other"))
    assert worker.wait() == 1
    assert worker.log.endswith("giving up after 4 failures in a row: RuntimeError: a trap was sprung\n")

    shutil.rmtree(worker.datadir)
    spring_trap(worker.start(wait=False), "restore hang")
    assert answer(worker, "/readyz")[0] == answer(worker, "/api/ledger")[0] == 503
    assert status(worker)["phase"] == "restoring"
    worker.kill()

    expect(worker.start(), 105)
    set_trap(worker, "agent hang")
    app.send("click", clicks(1))
    until(lambda: "the agent count has been stuck" in answer(worker, "/healthz")[1])
    assert answer(worker, "/healthz")[0] == 503
