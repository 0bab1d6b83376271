"""A real schema registry, Apicurio, and Confluent's own serializers to write for it."""

import os
import subprocess
import sys
import tarfile
from contextlib import suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, duration_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from google.type import datetime_pb2, money_pb2, month_pb2
from jgo.maven import MavenContext

from adflow.local.kafka import find_java
from adflow.supervisor import HOST, Server
from tests.support.servers import free_port

_VERSION = "2.3.1.Final"
_API = "/apis/ccompat/v6"


def _fetch_apicurio():
    """Its jar, downloaded from Maven Central once on a machine."""
    downloads = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "adflow"
    folder = downloads / f"apicurio-{_VERSION}"
    if not folder.exists():
        downloads.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=downloads) as scratch:
            maven = MavenContext(repo_cache=Path(scratch, "repository"), timeout=60)
            release = maven.project("io.apicurio", "apicurio-registry-app").at_version(_VERSION)
            with tarfile.open(release.artifact(classifier="all", packaging="tar.gz").resolve()) as archive:
                archive.extractall(Path(scratch, "app"), filter="data")
            with suppress(OSError):  # Another process has been quicker.
                Path(scratch, "app").rename(folder)
    return folder / f"apicurio-registry-app-{_VERSION}-runner.jar"


class SchemaRegistry(Server):
    """Listens on loopback, and keeps its schemas over a restart."""

    name = "The schema registry"

    def __init__(self, folder):
        super().__init__(Path(folder), free_port())
        self.url = f"http://{HOST}:{self.port}{_API}"

    def client(self):
        return SchemaRegistryClient({"url": self.url})

    def _prepare(self):
        properties = {
            "quarkus.http.host": HOST,
            "quarkus.http.port": self.port,
            "quarkus.datasource.jdbc.url": "jdbc:h2:file:./schemas;WRITE_DELAY=0",
            "quarkus.oidc.tenant-enabled": "false",
        }
        options = [f"-D{name}={value}" for name, value in properties.items()]
        quick = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xmx512m"]
        return [find_java(), *quick, *options, "-jar", str(_fetch_apicurio())]

    def _answers(self):
        link = HTTPConnection(HOST, self.port, timeout=30)
        try:
            link.request("GET", f"{_API}/subjects")
            return link.getresponse().status == 200
        except HTTPException:
            return False
        finally:
            link.close()


@cache
def shared_registry(servers):
    """The one registry of a test run, which stops with `servers`. Whoever stops it sooner starts it again."""
    return servers.enter_context(SchemaRegistry(servers.enter_context(TemporaryDirectory())))


def value_of(topic):
    """What a serializer takes as its second argument."""
    return SerializationContext(topic, MessageField.VALUE)


def message_classes(texts):
    """Compile .proto files, given by name. Gives a function from a message's full name to its class."""
    with TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        options = ["-I.", f"-I{files('grpc_tools') / '_proto'}", "--include_imports", "-oall"]
        # Confluent's and Google's own files, from their packages.
        known = [descriptor_pb2, meta_pb2, decimal_pb2, duration_pb2, datetime_pb2, money_pb2, month_pb2]
        imports = FileDescriptorSet()
        for module in known:
            imports.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
        Path(folder, "imports").write_bytes(imports.SerializeToString())
        options.append("--descriptor_set_in=imports")
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *texts], cwd=folder, check=True)
        compiled = FileDescriptorSet.FromString(Path(folder, "all").read_bytes())
    pool = DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(name))
