"""`python -m tests.hosts`: the traffic and the audit of `tests.chaos`, with faults of the network."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from adflow.local.kafka import Kafka, KafkaNode
from tests.chaos.rig import Rig
from tests.hosts.network import HUB_ADDRESS, cut, hosts_of, network_named
from tests.support import own_mysql, own_redis
from tests.support.app import run_sql
from tests.support.servers import QUICK_JAVA

_PORT = 9092
# Longer than Kafka waits for a silent worker or broker.
_CUT_S = 25


class _Broker(KafkaNode):
    def __init__(self, node, host, voters):
        listeners = f"PLAINTEXT://{host.address}:{_PORT},CONTROLLER://{host.address}:{_PORT + 1}"
        own = {"listeners": listeners, "controller.quorum.voters": voters}
        super().__init__(node.folder, _PORT, node.version, node.properties | own)
        self.host = host

    def _prepare(self):
        return [*self.host.enter, *super()._prepare()]

    def _answers(self):
        socket.create_connection((self.host.address, _PORT), timeout=2).close()
        return True


class _Brokers(Kafka):
    def __init__(self, folder, hosts):
        super().__init__(folder, [_PORT] * len(hosts))
        voters = ",".join(f"{n}@{host.address}:{_PORT + 1}" for n, host in enumerate(hosts, 1))
        self.nodes = [_Broker(node, host, voters) for node, host in zip(self.nodes, hosts, strict=True)]

    @property
    def address(self):
        return ",".join(f"{node.host.address}:{_PORT}" for node in self.nodes)


class HostsRig(Rig):
    def __init__(self, folder, network, seed, rate):
        super().__init__(folder, seed, 3, rate)
        _, self.broker_hosts, self.worker_hosts = hosts_of(network)
        self.kafka = _Brokers(folder / "kafka", self.broker_hosts)
        self.redis = own_redis(folder / "redis", ["--bind", "0.0.0.0", "--protected-mode", "no"])
        self.mysql = own_mysql(folder / "mysql", ["--bind-address=0.0.0.0"])

    def launch(self):
        app, host = self.app, self.worker_hosts[len(self.workers)]
        if not self.workers:
            app.values["api_token"] = "the-token-of-these-hosts"
            run_sql(self.mysql.url, "CREATE USER remote IDENTIFIED BY 'remote'")
            run_sql(self.mysql.url, "GRANT ALL ON *.* TO remote")
        app.faust = [*host.enter, app.bin / "faust", "-A", "adflow"]
        worker = app.worker(
            *("--web-bind", "0.0.0.0", "--web-host", host.address),
            wait=False,
            redis_url=f"redis://{HUB_ADDRESS}:{self.redis.port}/0",
            mysql_url=f"mysql://remote:remote@{HUB_ADDRESS}:{self.mysql.port}/{app.id}",
        )
        worker.host = host.address
        self.workers.append(worker)

    def pick(self):
        """A worker that has partitions, its host, and the other workers' hosts."""
        worker = self.victim()
        host = self.worker_hosts[self.workers.index(worker)]
        return worker, host, [other for other in self.worker_hosts if other != host]


def worker_from_kafka(rig):
    """The others must take its partitions and go on, and it must not answer from what it last knew."""
    worker, host, _ = rig.pick()
    with cut([host], rig.broker_hosts):
        rig.catch_up()
        rig.wait(lambda: not worker.is_ready(), "the lone worker to say that it is not ready")
        assert worker.request("GET", "/api/ledger").status == 503


def worker_deaf_to_kafka(rig):
    _, host, _ = rig.pick()
    with cut(rig.broker_hosts, [host], both_ways=False):
        rig.catch_up()


def kafka_deaf_to_worker(rig):
    _, host, _ = rig.pick()
    with cut([host], rig.broker_hosts, both_ways=False):
        rig.catch_up()


def worker_from_one_broker(rig):
    """Its partitions may stand still until the cut heals."""
    _, host, _ = rig.pick()
    with cut([host], [rig.random.choice(rig.broker_hosts)]):
        time.sleep(_CUT_S)


def _between_workers(rig, both_ways):
    """Counting needs only Kafka. A question needs every worker, so it must fail and not give a part."""
    worker, host, others = rig.pick()
    with cut([host], others, both_ways=both_ways):
        rig.catch_up()
        for asked in (worker, next(each for each in rig.workers if each is not worker)):
            assert asked.request("GET", "/api/ledger").status == 503
        rig.catch_up()


def broker_from_brokers(rig):
    """The workers still reach it, and it may go on believing that it leads."""
    lone, *others = rig.random.sample(rig.broker_hosts, 3)
    with cut([lone], others):
        time.sleep(_CUT_S)


FAULTS = {
    "worker-from-kafka": worker_from_kafka,
    "worker-deaf-to-kafka": worker_deaf_to_kafka,
    "kafka-deaf-to-worker": kafka_deaf_to_worker,
    "worker-from-one-broker": worker_from_one_broker,
    "between-workers": lambda rig: _between_workers(rig, both_ways=True),
    "between-workers-one-way": lambda rig: _between_workers(rig, both_ways=False),
    "broker-from-brokers": broker_from_brokers,
}


def _run(network, kinds, seed, rate):
    folder = Path(tempfile.mkdtemp(prefix="adflow-hosts-"))
    print(f"Seed {seed}. The logs stay in {folder} if this fails.", flush=True)
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    os.environ.setdefault("JAVA_TOOL_OPTIONS", QUICK_JAVA)
    with HostsRig(folder, network, seed, rate) as rig:
        rig.start()
        rig.operator.change_rules()
        for kind in kinds:
            rig.scale_to(3)
            rig.wait(lambda: all(rig.status(worker)["shards"] for worker in rig.workers), "even shares")
            rig.catch_up()
            with rig.blow(kind):
                rig.send_past_day()
                FAULTS[kind](rig)
            print(f"{kind:26} level {rig.blows[-1].recovery_s:.1f} s after the cut healed", flush=True)
        rig.scale_to(3)
        rig.audit(patience_s=60)
    print(f"Exact after {len(kinds)} cuts and {len(rig.traffic.sent['click']):,} clicks.")
    shutil.rmtree(folder)


@click.command(epilog=f"Kinds: {', '.join(FAULTS)}.")
@click.argument("kinds", nargs=-1, type=click.Choice(list(FAULTS)), metavar="[KIND]...")
@click.option("--seed", default=1, show_default=True, help="Chooses the records and the victims.")
@click.option("--rate", default=100, show_default=True, help="Clicks a second.")
@click.option("--inside", hidden=True, help="The network on whose hub this process runs.")
def main(kinds, seed, rate, inside):
    """Cut the network between workers and brokers, and compare every number with a recount."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if inside:
        _run(inside, kinds or list(FAULTS), seed, rate)
        return
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
        sys.exit("This needs root, and Linux with iproute2 and nftables.")
    network = f"adflow{os.getpid()}"
    with network_named(network) as hub:
        command = [*hub.enter, sys.executable, "-m", "tests.hosts", *sys.argv[1:], "--inside", network]
        with subprocess.Popen(command) as run:
            try:
                sys.exit(run.wait())
            finally:
                run.terminate()


main()
