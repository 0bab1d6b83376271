"""What the harness needs of a stream processor."""

from collections.abc import Mapping, Set
from typing import Any, Protocol


class Engine(Protocol):
    input_topic: str
    # The topic whose keys name the ad of each count.
    counts_topic: str

    def launch(self) -> None:
        """Start the processes, without waiting."""

    def wait_ready(self) -> None:
        """Return once the other methods may be called."""

    def pids(self) -> list[int]:
        """Raises RuntimeError if a process has ended."""

    def progress(self) -> object:
        """Changes whenever results are committed. It is asked for often, so it must be cheap."""

    def check(self, expected: Any) -> None:
        """Raises AssertionError unless the committed results are complete and right."""


def require_equal(what: str, got: Any, expected: Any) -> None:
    """Raises AssertionError, with one example of the difference."""
    if got == expected:
        return
    if isinstance(expected, Set):
        got, expected = dict.fromkeys(got, "there"), dict.fromkeys(expected, "there")
    if isinstance(expected, Mapping):
        key = next(key for side in (expected, got) for key in side if got.get(key) != expected.get(key))
        what, got, expected = f"{what} at {key!r}", got.get(key), expected.get(key)
    raise AssertionError(f"{what}: got {got!r:.300}, and the recount has {expected!r:.300}")
