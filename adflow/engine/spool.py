"""A scratch file for a report: pages go in under any bucket, and come back one bucket at a time."""

from collections import defaultdict
from collections.abc import Iterator
from io import SEEK_END
from tempfile import TemporaryFile
from typing import Any, Self

import orjson


class Spool:
    """A page is a JSON value. Use it as a context manager."""

    def __init__(self) -> None:
        self._file = TemporaryFile(prefix="adflow-")  # noqa: SIM115
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def add(self, bucket: int, page: Any) -> None:
        self._extents[bucket].append((self._file.seek(0, SEEK_END), self._file.write(orjson.dumps(page))))

    def buckets(self) -> list[int]:
        return list(self._extents)

    def pages(self, bucket: int) -> Iterator[Any]:
        for start, size in self._extents[bucket]:
            self._file.seek(start)
            yield orjson.loads(self._file.read(size))
