"""adflow with one batch that computes for longer than the group's timeout of 10 s."""

import time

from adflow.worker import app

_topology = app.worker.topology
_run = _topology.run
_delays_s = [14]


def _run_slowly(batch):
    if batch.chunks and _delays_s:
        done_at = time.monotonic() + _delays_s.pop()
        while time.monotonic() < done_at:
            pass
    _run(batch)


_topology.run = _run_slowly
