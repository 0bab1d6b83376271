"""Faults while the open days are judged by new rules."""

import signal

from tests.chaos.traps import set_trap

# With fewer, a partition might be judged in a single commit.
_LEAST_CLICKS = 6000


def kill_in_pass(rig, kind):
    """A worker dies when a part of its pass is committed, and is started again at once."""
    rig.wait(lambda: len(rig.traffic.sent["click"]) > _LEAST_CLICKS, "clicks to judge again")
    worker = rig.victim()
    with rig.blow(kind):
        rig.wait(rig.rules.is_confirmed, "the last rules")
        rig.workers.remove(worker)
        set_trap(worker, "pass kill")
        rig.change_rules()
        assert worker.wait() == -signal.SIGKILL
        (worker.datadir.parent / f"sprung-{worker.pid}").unlink()
        rig.launch(worker)


FAULTS = {"kill-in-pass": (kill_in_pass, 4)}
