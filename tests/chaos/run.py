"""The kinds of fault, the plan of a full run, and the running of one stretch of it up to its audit."""

import statistics
import time
from random import Random

from tests.chaos import change_faults, server_faults, worker_faults
from tests.chaos.rig import STEP_LIMIT_S, time_limit

FAULTS = worker_faults.FAULTS | server_faults.FAULTS | change_faults.FAULTS

FULL_RUN = 300
_STRETCH = 25
# A full run begins with these, while each partition has three replicas.
_ON_REPLICAS = (
    *("broker-outage", "broker-frozen", "broker-restart", "leader-lost", "lost-tail"),
    *("dropped-marker", "dropped-shuffle-marker"),
    *("kill-before-commit", "kill-after-commit", "fenced") * 2,
)
# It then brings every other kind once, and fills up with these in their shares. None waits out a timeout.
_REPEATED = {
    "kill-before-commit": 26,
    "kill-after-commit": 24,
    "kill-in-retraction": 10,
    "kill-in-pass": 8,
    "kill-in-undo": 3,
    "fenced": 56,
    "failing-agent": 16,
    "redis-down": 12,
    "redis-frozen": 8,
    "redis-restarted": 22,
    "redis-emptied": 10,
    "redis-evicted": 8,
    "mysql-down": 6,
    "mysql-frozen": 8,
    "mysql-restarted": 8,
    "mysql-emptied": 5,
}
# These would hide what earlier faults did, so they come straight after an audit.
_ERASING = ("kill-in-clear", "redis-emptied", "redis-evicted", "mysql-emptied")

# As every so many faults begin, a past day is sent, the rules change, or an adjustment is made.
_PAST_DAY_EVERY = 5
_CHANGE_EVERY = 6
_ADJUSTMENTS = ("credit", "reprice", "undo")
# By kind of fault, the most seconds from the kill until the outputs are level.
_PROMISED_S = {"kill-at-random": 20, "idle-takeover": 20, "kill-with-standby": 15, "standby-in-pass": 15}
_STOP_S = 10


def full_plan(seed, faults=FULL_RUN):
    """The stretches between audits. Each but the first clears today, so its audit recounts only its own."""
    random = Random(seed)
    kinds = [kind for kind in FAULTS if kind not in (*_ON_REPLICAS, "kill-in-clear")]
    left = max(faults - len(_ON_REPLICAS), len(kinds))
    count = -(-left // _STRETCH)
    kinds += random.choices(list(_REPEATED), list(_REPEATED.values()), k=left - count - len(kinds))
    random.shuffle(kinds)
    stretches = [["kill-in-clear", *kinds[number::count]] for number in range(count)]
    for stretch in stretches:
        random.shuffle(stretch)
        stretch.sort(key=lambda kind: kind not in _ERASING)
    return [random.sample(_ON_REPLICAS, len(_ON_REPLICAS)), *stretches]


def in_stretches(kinds):
    return [kinds[start : start + _STRETCH] for start in range(0, len(kinds), _STRETCH)]


def run(rig, kinds, patience_s=60, *, is_last=True):
    """Bring these faults, and then audit. Raises InexactError if a number is wrong."""
    for number, kind in enumerate(kinds):
        told, began = len(rig.blows), time.monotonic()
        with time_limit(STEP_LIMIT_S, f"the fault {kind}"):
            _begin_changes(rig, number, kind)
            FAULTS[kind](rig, kind)
            rig.scale_to(2)
        for count, blow in enumerate(rig.blows[told:], told + 1):
            print(
                f"{rig.age_s:4.0f} s {count:4} {kind:26} at {blow.counted:,} of {blow.sent:,} clicks; "
                f"recovered in {blow.recovery_s:.1f} s",
                flush=True,
            )
        rig.spent_s[kind] += time.monotonic() - began
    began = time.monotonic()
    with time_limit(STEP_LIMIT_S, "the audit"):
        rig.audit(patience_s, is_last=is_last)
    rig.spent_s["audits"] += time.monotonic() - began
    print(f"{rig.age_s:4.0f} s      exact after {len(rig.blows)} faults", flush=True)


def _begin_changes(rig, number, kind):
    """What goes on while the fault with this number in its stretch strikes."""
    if number % _CHANGE_EVERY == 4:
        days = rig.settled_days()
        rig.adjust(_ADJUSTMENTS[len(rig.operator.adjustments) % len(_ADJUSTMENTS)], days)
    # A credit needs clicks that no earlier one has taken.
    if number % _PAST_DAY_EVERY == 0 or kind == "kill-in-credit":
        rig.send_past_day()
    if number % _CHANGE_EVERY == 1:
        rig.wait_for_operator()
        rig.operator.change_rules()


def broken_promises(rig):
    """Times hold only on a machine that is otherwise idle, so they are judged apart from the numbers."""
    timed = [(f"Recovery from {b.kind}", b.recovery_s, _PROMISED_S.get(b.kind)) for b in rig.blows]
    timed += [("A stop", seconds, _STOP_S) for seconds in rig.stops_s]
    return [f"{what} took {s:.1f} s, over {most} s." for what, s, most in timed if most and s > most]


def summary(rig):
    lines = [f"{'':32} {'recovery':^18}".rstrip()]
    lines.append(f"{'fault':26} {'count':>5} {'median s':>9} {'worst s':>8} {'spent s':>8}")
    for kind in FAULTS:
        if times := [blow.recovery_s for blow in rig.blows if blow.kind == kind]:
            figures = f"{statistics.median(times):9.1f} {max(times):8.1f} {rig.spent_s[kind]:8.0f}"
            lines.append(f"{kind:26} {len(times):5} {figures}")
    lines.append(f"The run took {rig.age_s:.0f} s, of which the audits took {rig.spent_s['audits']:.0f} s.")
    if rig.stops_s:
        lines.append(f"The slowest of {len(rig.stops_s)} stops by SIGTERM took {max(rig.stops_s):.1f} s.")
    sent = ", ".join(f"{len(records):,} {kind} records" for kind, records in rig.traffic.sent.items())
    lines.append(f"Exact after {len(rig.blows)} faults: {sent}; {len(rig.traffic.past_days)} days closed.")
    operator = rig.operator
    lines.append(
        f"Versions of the rules: {len(operator.texts)}; of the ads: {operator.ads_version}. Clears: "
        f"{operator.clears}. Adjustments: {len(operator.adjustments)}. Every verdict and net was compared."
    )
    return "\n".join(lines)
