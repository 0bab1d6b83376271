"""Faults of the workers. Each starts and ends with two of them, and checks that it struck as it meant to."""

import asyncio
import errno
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from aiokafka import AIOKafkaProducer

from tests.chaos.rig import PARTITIONS
from tests.chaos.traps import spring_trap

_GIVE_UP_S = 180
# A worker gives up at the next failure.
_MOST_FAILURES = 3
# Among so many clicks, each partition has an offence.
_OFFENDING_CLICKS = 1500


def kill_at(point, rig, kind):
    """The worker kills itself at a point of its round, and is started again at once."""
    if point == "retraction":
        rig.fill_today()
    worker = rig.victim()
    with rig.blow(kind):
        rig.workers.remove(worker)
        if point == "retraction":
            rig.traffic.hurry(_OFFENDING_CLICKS)
        spring_trap(worker, f"{point} kill")
        assert worker.wait() == -signal.SIGKILL
        rig.launch(worker)


def kill_at_random(rig, kind):
    """It stays dead until the other has taken over."""
    rig.catch_up()
    worker = rig.victim()
    with rig.blow(kind):
        time.sleep(rig.random.random() / 5)
        _kill(rig, worker)


def takeover_by_idle_worker(rig, kind):
    rig.scale_to(PARTITIONS + 1)
    rig.catch_up()
    [idle] = rig.wait(lambda: [w for w in rig.workers if not rig.status(w)["shards"]], "an idle worker")
    worker = rig.victim()
    with rig.blow(kind):
        _kill(rig, worker)
    rig.wait(lambda: rig.status(idle)["shards"], "the idle worker to take over")


def freeze_at(point, rig, kind):
    """It wakes when its partitions have long been another's, and goes on with what it was doing."""
    worker = rig.victim()
    with rig.blow(kind):
        spring_trap(worker, f"{point} freeze")
    [other] = set(rig.workers) - {worker}
    rig.wait(lambda: len(rig.status(other)["shards"]) == PARTITIONS, "the takeover")
    worker.signal(signal.SIGCONT)


def fence(rig, kind):
    """A stranger starts a producer under each of the app's transactional ids."""

    async def usurp():
        for shard in range(PARTITIONS):
            name = f"{rig.app.id}-{shard}"
            async with AIOKafkaProducer(bootstrap_servers=rig.kafka.address, transactional_id=name):
                pass

    before = _restarts(rig)
    with rig.blow(kind):
        asyncio.run(usurp())
    assert _restarts(rig) > before, "no worker was fenced"


def failing_agent(rig, kind):
    """An agent raises after it has changed its tables."""
    worker = rig.victim()
    with rig.blow(kind):
        spring_trap(worker, "agent raise")
    rig.failures[worker.pid] += 1
    if rig.failures[worker.pid] == _MOST_FAILURES:
        rig.stop(worker)


def wedged(rig, kind):
    """A worker blocks while it holds the GIL. The other takes over, and the first ends itself."""
    worker = rig.victim()
    with rig.blow(kind):
        rig.workers.remove(worker)
        spring_trap(worker, "before-transaction wedge")
        assert worker.wait() == 1
        assert "Timeout (" in worker.log
    rig.launch(worker)


def other_threshold(rig, kind):
    """A third worker has half the threshold. If it judged any click, honest users would be banned."""
    with rig.blow(kind):
        worker = rig.launch(ADFLOW_BAN_THRESHOLD="50")
        for each in rig.workers:
            rig.wait(lambda: "50, not 100" in rig.status(each)["warnings"].get("settings", ""), "the warning")  # noqa: B023
        rig.wait(rig.is_settled, "the others to keep the partitions")
        assert rig.status(worker)["shards"] == []
    rig.stop(worker)


def scale(rig, kind):
    """From two workers to 1, 2, 3 and 1. Each step is a fault."""
    for size in (1, 2, 3, 1):
        with rig.blow(kind):
            rig.scale_to(size)


def lost_folder(rig, kind):
    """The only worker's, so that all the tables come from Kafka."""
    rig.scale_to(1)
    [worker] = rig.workers
    with rig.blow(kind):
        _kill(rig, worker)
        shutil.rmtree(worker.datadir)
        rig.launch(worker)


def kill_in_restore(rig, kind):
    """A worker dies while it rebuilds its folder, and goes on from what it had written."""
    worker = rig.victim()
    with rig.blow(kind):
        rig.stop(worker)
        shutil.rmtree(worker.datadir)
        spring_trap(worker.start(wait=False), "restore kill")
        assert worker.wait() == -signal.SIGKILL
        rig.launch(worker)


def compacted_changelog(rig, kind):
    """Every folder is lost after Kafka has compacted the logs."""
    rig.wait(lambda: all(_is_compacted(rig, node) for node in rig.holders), "Kafka to compact the logs")
    with rig.blow(kind):
        for worker in list(rig.workers):
            rig.stop(worker)
        for worker in rig.app.workers:
            shutil.rmtree(worker.datadir, ignore_errors=True)
        rig.launch(), rig.launch()


def full_disk(rig, kind):
    """The worker gives up and says why. With room again, it starts from the folder that it left."""
    worker = rig.victim()
    rig.stop(worker)
    with small_disk(rig.folder / "disk") as disk:
        shutil.move(worker.datadir, disk / "data")
        worker.datadir.symlink_to(disk / "data")
        rig.launch(worker)
        rig.scale_to(2)
        logged = len(worker.log)
        with rig.blow(kind):
            rig.workers.remove(worker)
            with (disk / "ballast").open("wb", buffering=0) as ballast:
                deadline = time.monotonic() + _GIVE_UP_S
                while worker.running:
                    assert time.monotonic() < deadline, f"it runs on a full disk:\n{worker.log[-3000:]}"
                    _fill(ballast)
            assert worker.wait() == 1
            assert "space left on device" in worker.log[logged:].splitlines()[-1]
        worker.datadir.unlink()
        shutil.copytree(disk / "data", worker.datadir)
    rig.launch(worker)


def kill_with_standby(rig, kind):
    """The owner stays dead."""
    victim = _victim_with_standby(rig)
    with rig.blow(kind):
        _kill(rig, victim)


def kill_with_standby_in_pass(rig, kind):
    """It dies while today's clicks are judged by new rules, and the standby must go on with that too."""
    rig.fill_today()
    victim = _victim_with_standby(rig)
    with rig.blow(kind), rig.dying(victim, "pass"):
        rig.operator.change_rules()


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


def _victim_with_standby(rig):
    """A third worker's setting keeps standbys for as long as that worker runs."""

    def is_covered():
        statuses = [rig.status(worker) for worker in rig.workers]
        copied = {shard for status in statuses for shard in status["copies"]}
        return len(copied) == PARTITIONS and all(status["shards"] for status in statuses)

    victim = rig.victim()
    rig.launch(ADFLOW_STANDBYS="1")
    rig.scale_to(3)
    rig.wait(is_covered, "even shares, and a copy of every partition")
    rig.catch_up()
    return victim


def _newcomer(rig):
    for worker in rig.app.workers:
        if not worker.running:
            shutil.rmtree(worker.datadir, ignore_errors=True)
    return rig.launch()


def _kill(rig, worker):
    rig.workers.remove(worker)
    worker.kill()
    assert worker.wait() == -signal.SIGKILL


def _restarts(rig):
    return rig.wait(lambda: [sum(rig.status(worker)["restarts"] for worker in rig.workers)], "the status")


def _is_compacted(rig, node):
    """Whether the broker's cleaner has been through a part of every log."""
    _, _, *lines = (node.folder / "log" / "cleaner-offset-checkpoint").read_text().splitlines() or ("", "")
    cleaned = [topic for topic, _, offset in map(str.split, lines) if topic in rig.logs and int(offset)]
    return len(cleaned) == len(rig.logs) * PARTITIONS


@contextmanager
def small_disk(path, size_mib=128):
    """A tmpfs in a mount namespace of its own, which needs no root and goes with its holder."""
    path.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size_mib}m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "a full disk needs Linux with user namespaces"
        yield Path(f"/proc/{holder.pid}/root{path}")


def _fill(file):
    try:
        file.write(bytes(1 << 20))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        time.sleep(0.02)


FAULTS = {
    "kill-before-commit": partial(kill_at, "before-commit"),
    "kill-after-commit": partial(kill_at, "after-commit"),
    "kill-in-retraction": partial(kill_at, "retraction"),
    "kill-in-restore": kill_in_restore,
    "kill-at-random": kill_at_random,
    "idle-takeover": takeover_by_idle_worker,
    "freeze-before-transaction": partial(freeze_at, "before-transaction"),
    "freeze-in-transaction": partial(freeze_at, "before-commit"),
    "freeze-after-commit": partial(freeze_at, "after-commit"),
    "fenced": fence,
    "failing-agent": failing_agent,
    "wedged": wedged,
    "other-threshold": other_threshold,
    "scale": scale,
    "lost-folder": lost_folder,
    "compacted-changelog": compacted_changelog,
    "full-disk": full_disk,
    "kill-with-standby": kill_with_standby,
    "standby-in-pass": kill_with_standby_in_pass,
    "kill-in-warm-up": partial(kill_newcomer_at, "copy"),
    "kill-heir-in-handover": partial(kill_newcomer_at, "fenced"),
    "kill-owner-in-handover": kill_owner_in_handover,
    "restart-on-folder": restart_on_folder,
}
