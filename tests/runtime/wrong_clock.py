"""adflow on a machine whose clock is ahead by CLOCK_AHEAD_MINUTES."""

import os
import time

from adflow.worker import app  # noqa: F401

_true_time = time.time
_ahead_s = 60 * int(os.environ["CLOCK_AHEAD_MINUTES"])

time.time = lambda: _true_time() + _ahead_s
