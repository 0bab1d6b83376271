"""A worker dies in the middle of an operator's change: new rules or prices, a clear, or an adjustment."""

import signal
from contextlib import contextmanager
from functools import partial

from tests.chaos.traps import set_trap

# With fewer, a partition might be judged or cleared in a single commit.
_LEAST_CLICKS = 6000


@contextmanager
def _dying(rig, worker, point):
    """The block makes the change in which the worker dies. It is started again at once."""
    rig.wait_for_operator()
    rig.workers.remove(worker)
    set_trap(worker, f"{point} kill")
    yield
    assert worker.wait() == -signal.SIGKILL
    (worker.datadir.parent / f"sprung-{worker.pid}").unlink()
    rig.launch(worker)


def _wait_for_clicks(rig):
    rig.wait(lambda: len(rig.traffic.sent["click"]) - rig.traffic.cleared > _LEAST_CLICKS, "clicks of today")


def _dying_on_shard_0(rig, agent):
    """It dies in the first round in which that agent reads a message, just before or after the commit."""
    [worker] = rig.wait(lambda: [w for w in rig.workers if 0 in rig.status(w)["shards"]], "shard 0's worker")
    return _dying(rig, worker, f"{agent}-{rig.random.choice(['before', 'after'])}-commit")


def kill_in_pass(rig, kind):
    _wait_for_clicks(rig)
    worker = rig.victim()
    with rig.blow(kind), _dying(rig, worker, "pass"):
        rig.operator.change_rules()


def kill_in_clear(rig, kind):
    """All of today's clicks so far count as a wrong load."""
    _wait_for_clicks(rig)
    worker = rig.victim()
    with rig.blow(kind), rig.traffic.paused():
        with _dying(rig, worker, "clear"):
            rig.operator.clear(rig.today)
        rig.wait_for_operator()
        rig.traffic.forget_today()
        rig.wait(lambda: not rig.beacons("mysql") and not rig.beacons("redis"), "the outputs to be cleared")


def kill_in_prices(rig, kind):
    final_days = rig.final_days()
    with rig.blow(kind), _dying_on_shard_0(rig, "rulebook"):
        rig.operator.change_ads(final_days)
    rig.wait_for_operator()


def kill_in_adjustment(action, rig, kind):
    days = rig.final_days()
    if action == "reprice":
        rig.operator.change_ads(days)
    if action == "undo" and not rig.operator.adjustments:
        rig.operator.credit(days[0], days[-1])
    rig.wait_for_operator()
    with rig.blow(kind), _dying_on_shard_0(rig, "adjust"):
        rig.adjust(action, days)


FAULTS = {
    "kill-in-pass": (kill_in_pass, 4),
    "kill-in-clear": (kill_in_clear, 1),
    "kill-in-prices": (kill_in_prices, 2),
    **{f"kill-in-{name}": (partial(kill_in_adjustment, name), 2) for name in ("credit", "reprice", "undo")},
}
