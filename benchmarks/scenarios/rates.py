"""The click job through a backlog: on adflow, on its first release and on a peer."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness.drain import drain
from benchmarks.harness.latency import commit_latency
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.written import Written
from benchmarks.inputs import Cache, Clicks
from benchmarks.peers.catalog import Peer
from benchmarks.peers.engine import PeerEngine
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from benchmarks.spellings import Registry
from tests.promises.test_stored_state import FORMATS, unpack


def adflow_rate(
    rig: Rig,
    clicks: Clicks,
    *,
    workers: int = 1,
    sinks: bool = False,
    latency: bool = False,
    source: Path | None = None,
    **settings: object,
) -> Figures:
    """`source` is a folder with another copy of adflow to run."""
    with rig.app(sinks=sinks, ban_threshold=clicks.threshold, **clicks.settings, **settings) as app:
        if source:
            app.faust = ["env", f"PYTHONPATH={source}", app.bin / "faust", "-A", "adflow"]
        engine = Workers(app, "click", compare_clicks, workers, clicks.rules)
        with Written(rig.servers_folder, f"{app.id}-") as written:
            figures = drain(rig, engine, clicks)
        figures["topic_bytes_per_click"] = written.total() / clicks.records
        figures["state_mib"] = engine.state_mib()
        return figures | commit_latency(rig, engine) if latency else figures


def framed_rate(rig: Rig, clicks: Clicks) -> Figures:
    with Registry() as registry:
        return adflow_rate(rig, clicks, schema_registry=registry.url)


def unpack_release_1(cache: Cache) -> Path:
    folder = cache.folder / "peers" / FORMATS[1]
    folder.mkdir(parents=True, exist_ok=True)
    unpack(FORMATS[1], folder)
    # Its launcher fails if another copy of adflow would be imported.
    check = ["env", f"PYTHONPATH={folder}", sys.executable, "-P", "-c", "import earlier_release"]
    subprocess.run(check, cwd=folder, check=True)
    return folder


def release_1_rate(rig: Rig, prepared: tuple[Path, Clicks], workers: int = 1) -> Figures:
    return adflow_rate(rig, prepared[1], workers=workers, source=prepared[0])


def peer_rate(rig: Rig, prepared: tuple[Peer, list[str], Clicks], *, latency: bool = False) -> Figures:
    peer, command, clicks = prepared
    with PeerEngine(rig, peer, command, clicks) as engine:
        figures = drain(rig, engine, clicks)
        return figures | commit_latency(rig, engine) if latency else figures
