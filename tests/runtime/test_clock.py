"""Days close by a worker's clock, so it warns when that is far from the brokers'."""

import pytest

from tests.chaos.traps import rig_workers
from tests.runtime.clicks import NOW_MS, clicks, expect, status
from tests.support import until

DAY_MS = 86_400_000


@pytest.mark.parametrize(("ahead_minutes", "said"), [(30, "0.5 hours ahead of"), (-180, "3.0 hours behind")])
def test_a_worker_names_a_wrong_clock_and_goes_on_counting(click_app, ahead_minutes, said):
    app = click_app(partitions=1)
    env = rig_workers(app) | {"CLOCK_AHEAD_MINUTES": str(ahead_minutes)}
    app.faust[-1] = "tests.runtime.wrong_clock"
    app.send("click", clicks(5, time_ms=NOW_MS - DAY_MS))
    worker = app.worker(env=env)
    expect(worker, 5)
    warning = until(lambda: status(worker)["warnings"].get("clock"))
    assert warning.startswith(f"This machine's clock is {said} Kafka's.")
