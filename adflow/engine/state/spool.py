"""A scratch file for a report: pages go in under any bucket, and come back one bucket at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import SEEK_END
from tempfile import TemporaryFile, gettempdir
from typing import Self

from adflow.errors import UserError


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Turn a failure to write a report's scratch files into an error that names the fix."""
    try:
        yield
    except Exception as error:  # RocksDB's errors have no type of their own
        raise UserError(
            f"cannot write scratch files in {gettempdir()} ({error}); make room, or set TMPDIR"
        ) from None


class Spool:
    """Use it as a context manager."""

    def __init__(self) -> None:
        self._file = TemporaryFile(prefix="adflow-")  # noqa: SIM115
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # After a failed write, closing fails too.
            self._file.close()

    def add(self, bucket: int, page: bytes) -> None:
        with writing_scratch():
            self._extents[bucket].append((self._file.seek(0, SEEK_END), self._file.write(page)))
            self._file.flush()

    def pages(self, bucket: int) -> Iterator[bytes]:
        for start, size in self._extents[bucket]:
            self._file.seek(start)
            yield self._file.read(size)
