"""What the harness needs of a stream processor."""

from collections.abc import Mapping, Set
from typing import Any, Protocol

from benchmarks.harness.watch import Sample, Watch


class Engine(Protocol):
    input_topic: str

    def launch(self) -> None:
        """Start the processes, without waiting."""

    def wait_ready(self) -> None:
        """Return once the other methods may be called."""

    def pids(self) -> list[int]:
        """Raises RuntimeError if a process has ended."""

    def wait(self, expected: Any, watch: Watch) -> Sample:
        """Give the sample at which the results were complete. Raises AssertionError if they stay wrong."""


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
