"""Apache Kafka in KRaft mode, run from jars that are downloaded from Maven Central once on a machine."""

import os
import re
import socket
import struct
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from adflow.errors import UserError
from adflow.supervisor import HOST, MissingProgramError, Server, Service, find_program

# Kafka's jars name no logger, and without one a broker fails in silence.
_LOGGER = "org.slf4j:slf4j-simple:1.7.36"
_TIMEOUT_S = 60

# On 4.3 and 4.4 a lone broker's restart can drop a commit's markers (KAFKA-20734), which costs a repair.
KAFKA_VERSION = "4.2.1"
_CLUSTER_ID = "YWRmbG93LWxvY2FsLTAwMQ"
_API_VERSIONS_REQUEST = struct.pack(">ihhih", 10, 18, 0, 1, -1)


def fetch_kafka(version: str) -> str:
    """The class path of this version."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "adflow"
    folder = cache / f"kafka-{version}"
    try:
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            # Under another name until whole: jgo would take an interrupted download for a finished one.
            with TemporaryDirectory(dir=cache) as scratch:
                jars = _download(f"org.apache.kafka:kafka_2.13:{version}", Path(scratch))
                with suppress(OSError):  # Another process has been quicker.
                    jars.rename(folder)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"Kafka {version} could not be downloaded to {cache}; check the network and that folder: {error}"
        ) from None
    return f"{folder}/*"


def _download(coordinate: str, scratch: Path) -> Path:
    from jgo.maven import MavenContext  # Slow to import, and seldom needed.

    maven = MavenContext(repo_cache=scratch / "repository", timeout=_TIMEOUT_S)
    named, implied = maven.resolver.resolve([maven.create_dependency(c) for c in (coordinate, _LOGGER)])
    (jars := scratch / "jars").mkdir()
    for dependency in [*named, *(each for each in implied if each.scope in ("compile", "runtime"))]:
        jar = dependency.artifact.resolve()
        jar.rename(jars / jar.name)
    return jars


@cache
def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = find_program(*([f"{home}/bin/java"] if home else []), "java")
    banner = subprocess.run([java, "-version"], capture_output=True, check=False).stderr if java else b""
    major = re.search(rb'version "(\d+)', banner)
    if not java or not major or int(major[1]) < 17:
        raise MissingProgramError(
            "Kafka needs Java 17 or later: apt install default-jre-headless, or brew install temurin"
        )
    return java


class KafkaNode(Server):
    """A broker on `port` that is also a controller, on `port + 1`."""

    name = "Kafka"

    def __init__(self, folder: Path, port: int, version: str, properties: Mapping[str, object]) -> None:
        super().__init__(folder, port)
        self.version = version
        self.properties = dict(properties)
        # Further arguments for the one-off formatting of the folder, such as --add-scram.
        self.format_options: Sequence[str] = ()

    def _prepare(self) -> Sequence[str]:
        java = [find_java(), "-XX:+UseSerialGC", "-cp", fetch_kafka(self.version)]
        config = self.folder / "server.properties"
        # A relative path, since Java reads this file as Latin-1 and the folder may have any name.
        properties = {**self.properties, "log.dirs": "log"}
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        if not (self.folder / "log" / "meta.properties").exists():
            tool = [*java, "kafka.tools.StorageTool"]
            self._set_up([*tool, "format", "-t", _CLUSTER_ID, "-c", config.name, *self.format_options])
        logging = [
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-Dorg.slf4j.simpleLogger.showDateTime=true",
        ]
        return [*java, "-Xmx1g", *logging, "kafka.Kafka", config.name]

    def _answers(self) -> bool:
        with socket.create_connection((HOST, self.port), timeout=2) as connection:
            connection.sendall(_API_VERSIONS_REQUEST)
            return bool(connection.recv(4))


class Kafka(Service):
    """One node for each of `ports`; each also takes the port after its own. `properties` win over ours."""

    def __init__(
        self,
        folder: Path,
        ports: Sequence[int],
        *,
        version: str = KAFKA_VERSION,
        properties: Mapping[str, object] | None = None,
    ) -> None:
        replicas = min(3, len(ports))
        in_sync = replicas // 2 + 1 if replicas == 3 else 1
        shared = {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{HOST}:{port + 1}" for n, port in enumerate(ports, 1)),
            "default.replication.factor": replicas,
            "min.insync.replicas": in_sync,
            "offsets.topic.replication.factor": replicas,
            "offsets.topic.num.partitions": len(ports),
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": in_sync,
            "transaction.state.log.num.partitions": len(ports),
            "share.coordinator.state.topic.replication.factor": replicas,
            "group.initial.rebalance.delay.ms": 0,
            "auto.create.topics.enable": "false",
            # A lone broker has nobody to hand its partitions to.
            "controlled.shutdown.enable": str(replicas > 1).lower(),
        }
        self.nodes = [
            KafkaNode(
                folder / f"node-{n}",
                port,
                version,
                shared
                | {"node.id": n, "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{port + 1}"}
                | dict(properties or {}),
            )
            for n, port in enumerate(ports, 1)
        ]

    @property
    def address(self) -> str:
        """The value for ADFLOW_KAFKA."""
        return ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    def start(self) -> Self:
        """Start the nodes that are down. None answers before a majority is up, so all launch first."""
        try:
            for node in self.nodes:
                node.launch()
            for node in self.nodes:
                node.wait_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self) -> None:
        """Stop the first node and kill the rest, which would wait in vain for a majority to let them go."""
        if all(node.running for node in self.nodes):
            self.nodes[0].stop()
        self.kill()

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()
