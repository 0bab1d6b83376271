"""A worker dies in the middle of an operator's change: new rules or prices, a clear, or an adjustment."""

from contextlib import contextmanager
from functools import partial


@contextmanager
def _dying(rig, worker, point):
    """The block makes the change in which the worker dies. It is started again at once."""
    with rig.dying(worker, point):
        yield
    rig.launch(worker)


def _dying_on_shard_0(rig, agent):
    """It dies in the first round in which that agent reads a message, just before or after the commit."""
    [worker] = rig.wait(lambda: [w for w in rig.workers if 0 in rig.status(w)["shards"]], "shard 0's worker")
    return _dying(rig, worker, f"{agent}-{rig.random.choice(['before', 'after'])}-commit")


def kill_in_pass(rig, kind):
    rig.fill_today()
    worker = rig.victim()
    with rig.blow(kind), _dying(rig, worker, "pass"):
        rig.operator.change_rules()


def kill_in_clear(rig, kind):
    """All of today's clicks so far count as a wrong load."""
    rig.fill_today()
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
    days = rig.settled_days() if action == "undo" else rig.final_days()
    if action == "reprice":
        rig.operator.change_ads(days)
    if action == "undo" and not rig.operator.made:
        rig.operator.credit(days[0], days[-1])
    rig.wait_for_operator()
    with rig.blow(kind), _dying_on_shard_0(rig, "adjust"):
        rig.adjust(action, days)


FAULTS = {
    "kill-in-pass": kill_in_pass,
    "kill-in-clear": kill_in_clear,
    "kill-in-prices": kill_in_prices,
    **{f"kill-in-{name}": partial(kill_in_adjustment, name) for name in ("credit", "reprice", "undo")},
}
