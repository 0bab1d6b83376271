"""What a scenario runs on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support import App, Servers

# A scenario's result: numbers by name, with the unit in the name.
Figures = dict[str, Any]


@dataclass(frozen=True)
class Rig:
    servers: Servers
    folder: Path
    servers_folder: Path
    # How long an engine may commit nothing before its results count as wrong.
    patience_s: float = 45

    def app(self, *, sinks: bool = False, **settings: object) -> App:
        """An adflow app with default settings, but for these."""
        urls = (self.servers.redis_url, self.servers.mysql_url) if sinks else ()
        return App(self.folder, self.servers.kafka, *urls, **settings)
