"""How a report's scratch files fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import gettempdir

from adflow.errors import UserError


@contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # RocksDB's errors have no type of their own
        raise UserError(
            f"cannot write scratch files in {gettempdir()} ({error}); make room, or set TMPDIR"
        ) from None
