"""The peers, and how each is run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.peers.build import jvm_job, python_job


@dataclass(frozen=True)
class Peer:
    title: str
    build: Callable[[Path], list[str]]
    # Milliseconds between commits or, for Spark, clicks in a batch.
    pace: int
    seconds: int
    # The slow ones get fewer clicks, and so less state.
    millions: float = 2
    # Topics that the job shuffles through and does not create.
    shuffles: tuple[str, ...] = ()


_flink = partial(jvm_job, "flink", "FlinkClicks")
_streams = partial(jvm_job, "kafka-streams", "StreamsClicks")
_spark = partial(jvm_job, "spark", "SparkClicks")
_bytewax = partial(python_job, "on_bytewax", ["bytewax[kafka]==0.21.1", "orjson"], [])
_quix = partial(python_job, "on_quix", ["quixstreams==3.28.1", "orjson"], [])
_faust = partial(
    python_job,
    "on_faust",
    ["faust-streaming[rocksdict,uvloop]==0.15.3", "aiokafka==0.14.0", "orjson"],
    # At a quieter level, Faust's spinner switches on debug records for every message.
    ["--loop", "uvloop", "worker", "--loglevel", "info"],
)
_SHUFFLES = ("users", "provinces", "ads")

FLINK = Peer("Flink 2.2, 5 s checkpoints", _flink, pace=5000, seconds=50)
PEERS = (
    Peer("Flink 2.2, 1 s checkpoints", _flink, pace=1000, seconds=50),
    FLINK,
    Peer("Kafka Streams 4.4", _streams, pace=1000, seconds=90),
    Peer("Spark 4.3", _spark, pace=500_000, seconds=60),
    Peer("Bytewax 0.21", _bytewax, pace=5000, seconds=55, millions=0.5),
    Peer("Quix Streams 3.28", _quix, pace=5000, seconds=75, millions=0.15, shuffles=_SHUFFLES),
    Peer("Stock Faust 0.15", _faust, pace=5000, seconds=85, millions=0.02, shuffles=_SHUFFLES),
)
