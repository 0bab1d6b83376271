"""Faults of standbys, warm-ups and restarts. Each brings in a third worker."""

import shutil
import signal
from functools import partial

from tests.chaos.rig import PARTITIONS
from tests.chaos.traps import spring_trap


def kill_with_standby(rig, kind):
    """The owner stays dead. The third worker's setting keeps standbys for as long as that worker runs."""
    victim = rig.victim()
    rig.launch(ADFLOW_STANDBYS="1")
    rig.scale_to(3)

    def copied():
        return {shard for worker in rig.workers for shard in rig.status(worker)["copies"]}

    rig.wait(lambda: len(copied()) == PARTITIONS, "a copy of every partition")
    with rig.blow(kind):
        rig.workers.remove(victim)
        victim.kill()


def kill_newcomer_at(point, rig, kind):
    """A worker with an empty folder dies on its way to a partition, and goes on from what it had written."""
    with rig.blow(kind):
        worker = _newcomer(rig)
        rig.workers.remove(worker)
        spring_trap(worker, f"{point} kill")
        assert worker.wait() == -signal.SIGKILL
        rig.launch(worker)
        rig.scale_to(3)


def kill_owner_in_handover(rig, kind):
    """The owner dies just as the copy of its partition has caught up, and is started again at once."""
    owner = max(rig.workers, key=lambda worker: len(rig.status(worker)["shards"]))
    with rig.blow(kind):
        worker = _newcomer(rig)
        spring_trap(worker, "warm freeze")
        rig.workers.remove(owner)
        owner.kill()
        worker.signal(signal.SIGCONT)
        rig.launch(owner)
        rig.scale_to(3)


def restart_on_folder(rig, kind):
    """Two workers restart in turn, by SIGTERM and by SIGKILL. The third would wait for them for minutes."""
    stopped, killed = rig.random.sample(rig.workers, 2)
    patient = rig.launch(ADFLOW_RESTART_WAIT="600")
    rig.scale_to(3)
    with rig.blow(kind):
        rig.stop(stopped)
        rig.launch(stopped)
    rig.scale_to(3)
    with rig.blow(kind):
        killed.kill()
        killed.start(wait=False)
    rig.stop(patient)


def _newcomer(rig):
    for worker in rig.app.workers:
        if not worker.running:
            shutil.rmtree(worker.datadir, ignore_errors=True)
    return rig.launch()


FAULTS = {
    "kill-with-standby": (kill_with_standby, 3),
    "kill-in-warm-up": (partial(kill_newcomer_at, "copy"), 2),
    "kill-heir-in-handover": (partial(kill_newcomer_at, "fenced"), 2),
    "kill-owner-in-handover": (kill_owner_in_handover, 2),
    "restart-on-folder": (restart_on_folder, 2),
}
