"""Ends a worker that is wedged, so that its supervisor can start another."""

import asyncio
import faulthandler
import logging
import os
import threading
from collections.abc import Callable
from typing import NoReturn

log = logging.getLogger(__name__)

_BEAT_S = 5.0
# The main loop may be blocked for this long, or the process stopped by a signal.
_BLOCKED_S = 120.0
# Every wait for Kafka ends well within this time, and is then begun again.
_IDLE_S = 300.0
# Faust's own shutdown takes about 2 s.
_EXIT_S = 4.0


def watch(signs_of_life: Callable[[], object], on_beat: Callable[[], None]) -> None:
    """From now on, exit with 1 if the running loop is blocked, or if `signs_of_life` stays the same."""
    loop = asyncio.get_running_loop()

    def beat(last_signs: object, idle_s: float) -> None:
        # This timer runs in a thread of C, so it fires even while a library holds the GIL. It prints
        # "Timeout" and each thread's stack to standard error.
        faulthandler.dump_traceback_later(_BLOCKED_S, exit=True, file=2)
        on_beat()
        signs = signs_of_life()
        # Counting beats leaves out any time for which the process was stopped.
        idle_s = idle_s + _BEAT_S if signs == last_signs else 0
        if idle_s >= _IDLE_S:
            waits = sorted({str(task.get_stack()[-1:]) for task in asyncio.all_tasks()})
            log.critical("Exiting, as the worker has done nothing for %.0f s. It waits at %s", idle_s, waits)
            exit_now(1)
        loop.call_later(_BEAT_S, beat, signs, idle_s)

    beat(None, 0)


def limit_exit(code: int) -> None:
    """End the process soon, even if a library's shutdown waits. Call it once all that matters is closed."""

    def end() -> None:
        log.warning("Exiting, though Faust has not finished stopping; a request may still be open")
        exit_now(code)

    timer = threading.Timer(_EXIT_S, end)
    timer.daemon = True
    timer.start()


def exit_now(code: int) -> NoReturn:
    """Flush the log and end the process, with no other clean-up."""
    logging.shutdown()
    os._exit(code)
