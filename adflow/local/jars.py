"""Kafka's jars, downloaded from Maven Central once on a machine."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from adflow.errors import UserError

# Kafka's jars name no logger, and without one a broker fails in silence.
_LOGGER = "org.slf4j:slf4j-simple:1.7.36"
_TIMEOUT_S = 60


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
