"""Polling with a deadline."""

import time

TIMEOUT_S = 120


def until(condition, timeout_s=TIMEOUT_S, what=None):
    """Call `condition` until it gives something true, and return that. A failed assert counts as not yet."""
    deadline = time.monotonic() + timeout_s
    while True:
        late = time.monotonic() > deadline
        try:
            result = condition()
            assert result, f"waited {timeout_s} s for {what or condition}"
        except AssertionError:
            if late:
                raise
            time.sleep(0.1)
        else:
            return result


def until_equal(read, expected, timeout_s=TIMEOUT_S):
    """Poll until `read()` gives `expected`; on a time-out the last difference is shown."""

    def equal():
        actual = read()
        assert actual == expected, f"got {actual!r:.2000}"
        return True

    until(equal, timeout_s)
