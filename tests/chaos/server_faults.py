"""Faults of Kafka, Redis and MySQL. The workers must ride them out: nothing starts one again."""

import signal
import time

_OUTAGE_S = 30
_OTHER = {"redis": "mysql", "mysql": "redis"}


def broker_outage(rig, kind):
    """Every broker is killed, and stays down for half a minute."""
    with rig.blow(kind):
        rig.kafka.kill()
        back_at = time.monotonic() + _OUTAGE_S
        for worker in rig.workers:
            rig.wait(lambda: worker.request("GET", "/readyz").status == 503, "/readyz to fail")  # noqa: B023
        time.sleep(max(0, back_at - time.monotonic()))
        for worker in rig.workers:
            assert [worker.request("GET", path).status for path in ("/healthz", "/readyz")] == [200, 503]
        rig.kafka.start()


def broker_frozen(rig, kind):
    """No broker answers, and one worker is told to stop meanwhile."""
    worker = rig.victim()
    with rig.blow(kind):
        for node in rig.kafka.nodes:
            node.send_signal(signal.SIGSTOP)
        rig.stop(worker)
        for node in rig.kafka.nodes:
            node.send_signal(signal.SIGCONT)
        rig.launch(worker)


def broker_restart(rig, kind):
    """The leader of a changelog partition gets SIGTERM, and starts again."""
    leader = _leader(rig)
    with rig.blow(kind):
        leader.restart()
    _wait_for_replicas(rig)


def leader_lost(rig, kind):
    """The leader of a changelog partition is killed. The results must flow again without it."""
    leader = _leader(rig)
    assert all(len(partition["isr"]) == 3 for partition in _partitions(rig))
    with rig.blow(kind):
        leader.kill()
    leader.start()
    _wait_for_replicas(rig)


def output_down(name, rig, kind):
    """It is killed, and the other output must go on meanwhile."""
    server = getattr(rig, name)
    with rig.blow(kind):
        server.kill()
        rig.catch_up(_OTHER[name])
        server.start()


def output_frozen(name, rig, kind):
    """It keeps its connections, and answers none."""
    server = getattr(rig, name)
    with rig.blow(kind):
        server.send_signal(signal.SIGSTOP)
        for _ in range(2):
            rig.catch_up(_OTHER[name])
        server.send_signal(signal.SIGCONT)


def output_restarted(name, rig, kind):
    with rig.blow(kind):
        getattr(rig, name).restart()


def redis_emptied(rig, kind):
    with rig.blow(kind):
        assert rig.app.redis.pipeline().dbsize().flushall().execute()[0]


def mysql_emptied(rig, kind):
    """The whole database is dropped."""
    with rig.blow(kind):
        rig.app.sql(f"DROP DATABASE {rig.app.id}")


def _partitions(rig, suffix=""):
    """Of the topics whose name ends so."""
    topics = rig.app.topics.admin(lambda client: client.describe_topics())
    return [part for topic in topics if topic["topic"].endswith(suffix) for part in topic["partitions"]]


def _leader(rig):
    leaders = sorted(partition["leader"] for partition in _partitions(rig, "-changelog"))
    return rig.kafka.nodes[rig.random.choice(leaders) - 1]


def _wait_for_replicas(rig):
    def in_sync():
        return all(len(partition["isr"]) == len(partition["replicas"]) for partition in _partitions(rig))

    rig.wait(in_sync, "the replicas to catch up")
