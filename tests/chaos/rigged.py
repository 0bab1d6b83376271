"""adflow with traps in it: `faust -A tests.chaos.rigged worker`.

A file `trap-PID` in the working folder names a point and an action, such as `before-commit kill`. When the
worker next passes that point it renames the file to `sprung-PID` and acts. CHAOS_WITHOUT takes one of
`SAFEGUARDS` out, CHAOS_PAGE_ROWS sizes the pages of long work, and CHAOS_TRIM_S is the time between trims of
the shuffle topic. CHAOS_TOMBSTONE_MS is the least delete.retention.ms that the worker accepts. A pass under
new rules takes CHAOS_PASS_PAGES pages in a round.
CHAOS_WARM_OFFSETS is what a warm folder may lack, and CHAOS_KEEP_UNWANTED_S how long an unwanted shard stays.
"""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import uuid
from pathlib import Path

import rocksdict
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from adflow.engine import batch
from adflow.engine.state.store import RocksStore
from adflow.jobs.clicks import screen, store
from adflow.runtime import membership, monitor, plan, restore, session, worker
from adflow.runtime.kafka import topics
from adflow.worker import app

_TRAP, _SPRUNG = (Path(f"{name}-{os.getpid()}") for name in ("trap", "sprung"))
_worker = app.worker
# The agents that have read a message in this round, other than one that closes a day.
_reading = set()
if "CHAOS_PAGE_ROWS" in os.environ:
    for _name, _module in list(sys.modules.items()):
        if _name.startswith("adflow.") and hasattr(_module, "ROUND_ROWS"):
            _module.ROUND_ROWS = int(os.environ["CHAOS_PAGE_ROWS"])
    store.BLOCK_ROWS = 40 * batch.ROUND_ROWS
screen._SHOWN_PAGES = int(os.environ.get("CHAOS_PASS_PAGES", screen._SHOWN_PAGES))
monitor._TRIM_S = float(os.environ.get("CHAOS_TRIM_S", monitor._TRIM_S))
plan.WARM_OFFSETS = int(os.environ.get("CHAOS_WARM_OFFSETS", plan.WARM_OFFSETS))
restore._KEEP_UNWANTED_S = float(os.environ.get("CHAOS_KEEP_UNWANTED_S", restore._KEEP_UNWANTED_S))
if "CHAOS_TOMBSTONE_MS" in os.environ:
    topics.TOMBSTONE_RETENTION_MS = int(os.environ["CHAOS_TOMBSTONE_MS"])


def _fail():
    raise RuntimeError("a trap was sprung")


def _hang():
    worker._STUCK_S = 1
    threading.Event().wait()


def _wedge():
    """Once the watchdog has set its timer with a shorter limit, block in a call that keeps the GIL."""
    worker._BLOCKED_S = 15
    asyncio.get_running_loop().call_later(worker._BEAT_S + 1, ctypes.PyDLL(None).sleep, 3600)


_ACTIONS = {
    "wedge": _wedge,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": _hang,
    "raise": _fail,
}


def _pass(point, condition=lambda: True):
    if _TRAP.exists():
        wanted, action, *again = _TRAP.read_text().split()
        if wanted == point and condition():
            if not again:
                _TRAP.rename(_SPRUNG)
            _ACTIONS[action]()


def _is_retracting():
    """Whether a retraction is committed in part."""
    table = _worker.topology.tables["retractions"]
    views = (_worker.view(shard) for shard in _worker.status()["shards"])
    return any(any(view.rows(table).scan()) for view in views)


def _is_judging():
    """Whether a pass under new rules is committed in part."""
    table = _worker.topology.tables["judged_by"]
    passes = (_worker.view(shard).rows(table).get("screen", {}) for shard in _worker.status()["shards"])
    return any(state.get("step") == "clicks" for state in passes)


def _is_clearing():
    """Whether a `days clear` is committed in part."""
    table = _worker.topology.tables["clears"]
    views = (_worker.view(shard) for shard in _worker.status()["shards"])
    return any(row["step"] for view in views for _, row in view.rows(table).scan())


def _is_restoring():
    return _worker.status()["to_restore"] > 0


def _around(owner, name):
    """Replace an attribute by the decorated function, which is given the original first."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


@_around(AIOKafkaProducer, "begin_transaction")
async def _begin(begin, producer):
    _pass("before-transaction")
    await begin(producer)


@_around(AIOKafkaProducer, "commit_transaction")
async def _commit(commit, producer):
    _pass("before-commit")
    _pass("retraction", _is_retracting)
    _pass("pass", _is_judging)
    _pass("clear", _is_clearing)
    agents = [_reading.pop() for _ in range(len(_reading))]
    for agent in agents:
        _pass(f"{agent}-before-commit")
    await commit(producer)
    for agent in agents:
        _pass(f"{agent}-after-commit")
    _pass("after-commit")


@_around(_worker.topology, "run")
def _run(run, batch):
    run(batch)
    if any(message.kind != "order" for message in batch.messages):
        _reading.add(batch.stage)
    if batch.stage == "count" and batch.messages:
        _pass("agent")


@_around(RocksStore, "write")
def _write(write, *args):
    write(*args)
    _pass("restore", _is_restoring)


@_around(restore.Replay, "write")
def _replay(write, replay, partition, records, next_offset):
    write(replay, partition, records, next_offset)
    if records and partition.partition not in _worker.status()["shards"]:
        _pass("copy")
        _pass("restore")


@_around(membership.Membership, "rebalance")
def _rebalance(rebalance, member):
    rebalance(member)
    _pass("warm")


@_around(session, "restore")
async def _restore(restore, *args):
    _pass("fenced")
    return await restore(*args)


@_around(rocksdict, "Rdict")
def _open(rdict, path, options, **kwargs):
    # RocksDB then reaches the disk every few seconds, so that a killed worker leaves a folder part way.
    options.set_write_buffer_size(64 << 10)
    return rdict(path, options, **kwargs)


def _without_fencing():
    @_around(AIOKafkaProducer, "__init__")
    def _(init, producer, transactional_id=None, **options):
        init(producer, transactional_id=transactional_id and uuid.uuid4().hex, **options)


def _without_restore():
    """The input goes on from where it was, but one table has not been brought up to there.

    The beacons' row is spared, since the rig waits for their count before it audits.
    """
    code = _worker.topology.tables["counts"].code.encode()

    @_around(RocksStore, "write")
    def _(write, store, keys, values):
        if _is_restoring():
            pairs = zip(keys, values, strict=True)
            rows = {key: value for key, value in pairs if not key.startswith(code) or b"beacon" in key}
            keys, values = list(rows), list(rows.values())
        write(store, keys, values)


def _without_isolation():
    @_around(AIOKafkaConsumer, "__init__")
    def _(init, consumer, **options):
        init(consumer, **options | {"isolation_level": "read_uncommitted"})


SAFEGUARDS = {"fencing": _without_fencing, "restore": _without_restore, "isolation": _without_isolation}
if _safeguard := os.environ.get("CHAOS_WITHOUT"):
    SAFEGUARDS[_safeguard]()
