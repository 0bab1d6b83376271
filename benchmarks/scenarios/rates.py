"""The click job through a backlog, on adflow and on a peer."""

from benchmarks.harness.drain import drain
from benchmarks.harness.latency import commit_latency
from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Clicks
from benchmarks.peers.catalog import Peer
from benchmarks.peers.engine import PeerEngine
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from benchmarks.workloads import mixed


def adflow_rate(
    rig: Rig, clicks: Clicks, *, workers: int = 1, sinks: bool = False, latency: bool = False
) -> Figures:
    with rig.app(sinks=sinks, ban_threshold=clicks.threshold) as app:
        engine = Workers(app, "click", compare_clicks, workers)
        figures = drain(rig, engine, clicks) | {
            "pairs": clicks.expected.pairs,
            "state_mib": engine.state_mib(),
        }
        return figures | commit_latency(rig, engine) if latency else figures


def prepare_peer(peer: Peer, cache: Cache) -> tuple[Peer, list[str], Clicks]:
    return peer, peer.build(cache.folder), cache.clicks(mixed, peer.clicks)


def peer_rate(rig: Rig, prepared: tuple[Peer, list[str], Clicks]) -> Figures:
    peer, command, clicks = prepared
    with PeerEngine(rig, peer, command, clicks.threshold) as engine:
        return drain(rig, engine, clicks) | commit_latency(rig, engine)
