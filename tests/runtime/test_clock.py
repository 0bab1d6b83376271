"""A worker names a clock that is far from the brokers'."""

import sys

import pytest

from tests.runtime.clicks import NOW_MS, clicks, expect, status
from tests.support import until

DAY_MS = 86_400_000
AHEAD = """
import time
time.time = lambda real=time.time: real() + {minutes} * 60
from faust.cli.faust import cli
cli()
"""


def faust_with_clock_ahead(minutes):
    return [sys.executable, "-c", AHEAD.format(minutes=minutes), "-A", "adflow"]


@pytest.mark.parametrize(("ahead_minutes", "said"), [(30, "0.5 hours ahead of"), (-180, "3.0 hours behind")])
def test_a_worker_names_a_wrong_clock_and_goes_on_counting(click_app, ahead_minutes, said):
    app = click_app(partitions=1)
    app.faust = faust_with_clock_ahead(ahead_minutes)
    app.send("click", clicks(5, time_ms=NOW_MS - DAY_MS))
    worker = app.worker()
    expect(worker, 5)
    warning = until(lambda: status(worker)["warnings"].get("clock"))
    assert warning.startswith(f"This machine's clock is {said} Kafka's.")


@pytest.mark.slow
@pytest.mark.parametrize("has_run", [False, True])
def test_a_clock_that_is_hours_ahead_of_kafkas_is_named_as_the_cause(click_app, has_run):
    app = click_app(partitions=1)
    if has_run:
        assert app.worker().stop() == 0
    app.send("click", clicks(5))
    app.faust = faust_with_clock_ahead(minutes=180)
    worker = app.worker(wait=False)
    until(lambda: "clock is probably an hour or more ahead" in worker.log)
    worker.kill()
    app.faust = None
    expect(app.worker(), valid=5)
