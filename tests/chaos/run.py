"""One run: faults in a seeded order, one after another on the same app, with audits between them."""

import statistics
import time
from functools import partial
from random import Random

from tests.chaos import change_faults, handover_faults, input_faults, output_faults
from tests.chaos import server_faults as servers
from tests.chaos import worker_faults as workers
from tests.chaos.audit import audit
from tests.chaos.rig import STEP_LIMIT_S, time_limit

# Each kind of fault, and how often a full run brings it.
FAULTS = {
    "kill-before-commit": (partial(workers.kill_at, "before-commit"), 5),
    "kill-after-commit": (partial(workers.kill_at, "after-commit"), 5),
    "kill-in-retraction": (partial(workers.kill_at, "retraction"), 4),
    "kill-in-restore": (workers.kill_in_restore, 2),
    "kill-at-random": (workers.kill_at_random, 2),
    "idle-takeover": (workers.takeover_by_idle_worker, 1),
    "freeze-before-transaction": (partial(workers.freeze_at, "before-transaction"), 1),
    "freeze-in-transaction": (partial(workers.freeze_at, "before-commit"), 1),
    "freeze-after-commit": (partial(workers.freeze_at, "after-commit"), 1),
    "fenced": (workers.fence, 10),
    "failing-agent": (workers.failing_agent, 3),
    "wedged": (workers.wedged, 1),
    "other-threshold": (workers.other_threshold, 1),
    "scale": (workers.scale, 3),
    "lost-folder": (workers.lost_folder, 1),
    "compacted-changelog": (workers.compacted_changelog, 2),
    "full-disk": (workers.full_disk, 1),
    "broker-outage": (servers.broker_outage, 1),
    "broker-frozen": (servers.broker_frozen, 1),
    "broker-restart": (servers.broker_restart, 1),
    "leader-lost": (servers.leader_lost, 2),
    "redis-down": (partial(servers.output_down, "redis"), 7),
    "redis-frozen": (partial(servers.output_frozen, "redis"), 7),
    "redis-restarted": (partial(servers.output_restarted, "redis"), 7),
    "redis-emptied": (servers.redis_emptied, 7),
    "mysql-down": (partial(servers.output_down, "mysql"), 5),
    "mysql-frozen": (partial(servers.output_frozen, "mysql"), 7),
    "mysql-restarted": (partial(servers.output_restarted, "mysql"), 5),
    "mysql-emptied": (servers.mysql_emptied, 3),
    **handover_faults.FAULTS,
    **servers.FAULTS,
    **input_faults.FAULTS,
    **output_faults.FAULTS,
    **change_faults.FAULTS,
}
# Emptying an output would hide what earlier faults did to it, so one audit at the end is not enough.
_AUDIT_EVERY = 15
# The rules change as every so many faults begin. The first fault meets none. Adjustments come in between.
_RULES_EVERY = 6
_ADJUSTMENTS = ("credit", "reprice", "undo")
_TAKEOVER_S = 20
_STANDBY_S = 15
_STOP_S = 10
# A longer run repeats the kinds that wait out no timeout.
_QUICK = (
    *("redis-", "mysql-", "fenced", "failing-agent"),
    *("kill-before-commit", "kill-after-commit", "kill-in-retraction"),
)


def full_plan(seed, at_least=0):
    kinds = [kind for kind, (_, times) in FAULTS.items() for _ in range(times)]
    random = Random(seed)
    kinds += random.choices([kind for kind in kinds if kind.startswith(_QUICK)], k=at_least - len(kinds))
    random.shuffle(kinds)
    return kinds


def run(rig, kinds, patience_s=60):
    """Raises InexactError if a number is wrong."""
    began = time.monotonic()
    for number, kind in enumerate(kinds, 1):
        told = len(rig.blows)
        inject, _ = FAULTS[kind]
        with time_limit(STEP_LIMIT_S, f"the fault {kind}"):
            if number % _RULES_EVERY == 5:
                rig.adjust(_ADJUSTMENTS[number // _RULES_EVERY % len(_ADJUSTMENTS)], rig.final_days())
            rig.send_past_day()
            if number % _RULES_EVERY == 2:
                rig.wait_for_operator()
                rig.operator.change_rules()
            inject(rig, kind)
            rig.scale_to(2)
        for count, blow in enumerate(rig.blows[told:], told + 1):
            print(
                f"{time.monotonic() - began:4.0f} s {count:4} {kind:26} at {blow.counted:,} of {blow.sent:,} "
                f"clicks; recovered in {blow.recovery_s:.1f} s",
                flush=True,
            )
        if number % _AUDIT_EVERY == 0 or number == len(kinds):
            with time_limit(STEP_LIMIT_S, "the audit"):
                audit(rig, patience_s)
            print(f"{time.monotonic() - began:4.0f} s      exact after {len(rig.blows)} faults", flush=True)


def broken_promises(rig):
    """Times hold only on a machine that is otherwise idle, so they are judged apart from the numbers."""
    takeovers_s = [blow.recovery_s for blow in rig.blows if blow.kind in ("kill-at-random", "idle-takeover")]
    standbys_s = [blow.recovery_s for blow in rig.blows if blow.kind == "kill-with-standby"]
    promises = (
        ("A takeover", takeovers_s, _TAKEOVER_S),
        ("A standby's takeover", standbys_s, _STANDBY_S),
        ("A stop", rig.stops_s, _STOP_S),
    )
    return [
        f"{what} took {s:.1f} s, over {most} s." for what, times, most in promises for s in times if s > most
    ]


def summary(rig):
    lines = [f"{'fault':26} {'count':>5} {'median s':>9} {'worst s':>8}"]
    for kind in FAULTS:
        if times := [blow.recovery_s for blow in rig.blows if blow.kind == kind]:
            lines.append(f"{kind:26} {len(times):5} {statistics.median(times):9.1f} {max(times):8.1f}")
    if rig.stops_s:
        lines.append(f"The slowest of {len(rig.stops_s)} stops by SIGTERM took {max(rig.stops_s):.1f} s.")
    sent = ", ".join(f"{len(records):,} {kind} records" for kind, records in rig.traffic.sent.items())
    lines.append(f"Exact after {len(rig.blows)} faults: {sent}; {rig.traffic.past_days} days closed.")
    operator = rig.operator
    lines.append(
        f"Versions of the rules: {len(operator.texts)}; of the ads: {operator.ads_version}. Clears: "
        f"{operator.clears}. Adjustments: {len(operator.adjustments)}. Every verdict and net was compared."
    )
    return "\n".join(lines)
