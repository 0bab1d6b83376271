"""Polling with a deadline."""

import time

TIMEOUT_S = 120
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 0.5


def until(condition, timeout_s=TIMEOUT_S, what=None):
    """Call `condition` until it gives something true, and return that. A failed assert counts as not yet."""
    deadline = time.monotonic() + timeout_s
    while True:
        late, began = time.monotonic() > deadline, time.thread_time()
        try:
            result = condition()
            assert result, f"waited {timeout_s} s for {what or condition}"
        except AssertionError:
            if late:
                raise
            # A costly condition, such as a recount, must leave the CPU to the work that it waits for.
            cost_s = time.thread_time() - began
            time.sleep(min(max(_SHORTEST_PAUSE_S, 4 * cost_s), _LONGEST_PAUSE_S))
        else:
            return result


def until_equal(read, expected, timeout_s=TIMEOUT_S):
    """Poll until `read()` gives `expected`; on a time-out the last difference is shown."""

    def equal():
        actual = read()
        assert actual == expected, f"got {actual!r:.2000}"
        return True

    until(equal, timeout_s)
