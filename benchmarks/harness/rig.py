"""What a scenario runs on."""

import resource
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.watch import Watch, usage
from tests.support import App, Servers

ROOT = Path(__file__).parents[2]
# With -P, only PYTHONPATH decides which copy of adflow runs.
ADFLOW = (sys.executable, "-P", "-m", "adflow")

# A run's result: numbers by name, with the unit in the name.
Figures = dict[str, Any]


@dataclass(frozen=True)
class Rig:
    servers: Servers
    folder: Path
    # The folder whose `adflow` package is measured.
    source: Path = ROOT
    # Where to write a profile of each worker, if one is wanted.
    profiles: Path | None = None
    # How long an engine may show no progress before its results count as wrong.
    patience_s: float = 90

    def app(self, *, redis: bool = False, mysql: bool = False, **settings: object) -> App:
        """An adflow app with default settings, but for these."""
        redis_url = self.servers.redis_url if redis else None
        mysql_url = self.servers.mysql_url if mysql else None
        app = App(self.folder, self.servers.kafka, redis_url, mysql_url, **settings)
        app.faust = ["env", f"PYTHONPATH={self.source}", app.bin / "faust", "-A", "adflow"]
        return app

    def run(self, command: Sequence[object], env: dict[str, str]) -> tuple[Figures, bytes]:
        """What a command used from launch to exit, and what it printed."""
        output, before_s = self.folder / "command.out", _ended_children_cpu_s()
        with output.open("wb") as stdout, (self.folder / "command.log").open("ab") as log:
            env = env | {"PYTHONPATH": str(self.source), "TMPDIR": str(self.folder)}
            arguments = list(map(str, command))
            process = subprocess.Popen(arguments, cwd=self.folder, env=env, stdout=stdout, stderr=log)
        try:
            with Watch([process.pid]) as watch:
                if process.wait():
                    raise RuntimeError(f"{' '.join(arguments)} exited with {process.returncode}")
        finally:
            process.kill()
        used = usage(watch.samples[0], watch.samples[-1])
        return used | {"cpu_s": _ended_children_cpu_s() - before_s}, output.read_bytes()


def _ended_children_cpu_s() -> float:
    """Exact, where samples would miss the end of a short run."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
