"""A worker that cannot go on ends itself, and RocksDB does not wait for a full disk."""

import signal
import subprocess
import sys
import time

import pytest

from tests.chaos.worker_faults import small_disk

WATCHED = """
import asyncio, ctypes, time
from adflow.runtime import worker
worker._BEAT_S, worker._BLOCKED_S, worker._IDLE_S = 0.05, {blocked_s}, 0.5
async def main():
    worker.watch({signs}, lambda: None)
    print(flush=True)
    {body}
asyncio.run(main())
"""
# Small buffers and small writes make RocksDB stall after a failed compaction. Large writes make it stall on a
# flush that then fails.
FILLING = """
import os, pathlib, sys, rocksdict
from adflow.engine.state.store import RocksStore
open_db = rocksdict.Rdict
def open_small(path, options, **more):
    options.set_write_buffer_size(64 << 10)
    return open_db(path, options, **more)
rocksdict.Rdict = open_small
store, rows = RocksStore(pathlib.Path(sys.argv[1]), 16), int(sys.argv[2])
try:
    while True:
        store.write([os.urandom(20) for _ in range(rows)], [os.urandom(1000) for _ in range(rows)])
finally:
    store.close()
"""


def start(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    with process:
        try:
            return process.wait(100), process.stderr.read()
        finally:
            process.kill()


def test_a_call_that_blocks_with_the_gil_ends_the_process():
    body = "ctypes.PyDLL(None).sleep(999)"
    code, log = outcome(start(WATCHED.format(blocked_s=0.5, signs="time.time", body=body)))
    assert code == 1 and log.startswith("Timeout") and "in main" in log


def test_a_wait_that_never_ends_ends_the_process():
    code, log = outcome(start(WATCHED.format(blocked_s=99, signs="int", body="await asyncio.Future()")))
    assert code == 1 and "has done nothing" in log


def test_a_short_stop_and_repeated_tries_are_not_taken_for_a_wedge():
    process = start(WATCHED.format(blocked_s=99, signs="time.time", body="await asyncio.sleep(1.5)"))
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    time.sleep(0.7)
    process.send_signal(signal.SIGCONT)
    assert outcome(process) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "disk_mib"), [(20, 30), (3000, 8)])
def test_a_full_disk_fails_the_write_and_the_store_closes(tmp_path, rows, disk_mib):
    with small_disk(tmp_path / "disk", disk_mib) as disk:
        code, log = outcome(start(FILLING, disk / "db", rows))
    assert code == 1 and "space left on device" in log


def test_more_shards_open_than_the_soft_limit_of_open_files_allows(tmp_path):
    code = """
import pathlib, resource, sys
from adflow.engine.state.store import RocksStore
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
stores = [RocksStore(pathlib.Path(sys.argv[1], str(shard)), 16) for shard in range(12)]
"""
    assert outcome(start(code, tmp_path)) == (0, "")
