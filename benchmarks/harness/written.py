"""Counts the bytes that a broker appends to some topics, as stored, and so after compression."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

_INTERVAL_S = 1


class Written:
    """Compaction and trimming shrink the older segments, so each is measured while it is the newest."""

    def __init__(self, broker_folder: Path, topic_prefix: str) -> None:
        self._partitions = f"{topic_prefix}*"
        self._folder = next(broker_folder.rglob("meta.properties")).parent
        self._newest: dict[Path, Path] = {}
        self._sizes: dict[Path, int] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_measuring)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def total(self) -> int:
        if not self._sizes:
            raise RuntimeError(f"no segments of {self._partitions} were found in {self._folder}")
        return sum(self._sizes.values())

    def _keep_measuring(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            self._measure()
        self._measure()

    def _measure(self) -> None:
        for segment in sorted(self._folder.glob(f"{self._partitions}/*.log")):
            if segment >= self._newest.get(segment.parent, segment):
                self._newest[segment.parent] = segment
                with suppress(FileNotFoundError):
                    self._sizes[segment] = max(segment.stat().st_size, self._sizes.get(segment, 0))
