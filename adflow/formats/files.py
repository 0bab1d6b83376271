"""Files as people save them, to chunks of rows."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.formats.schema import Chunk, Field, Schema
from adflow.settings import Settings

_AREAS = Schema("areas", (Field("province"), Field("area")))
_IDS = Schema("ids", (Field("user", aliases=("userid", "id")),))


def read_file(
    path: str | Path,
    schema: Schema,
    settings: Settings,
    *,
    encoding: str = "utf-8",
    now_ms: int,
    on_progress: Callable[[int], None] | None = None,
) -> Iterator[Chunk]:
    """`on_progress` is told how many bytes of the file have been read so far. Raises UserError."""
    layout = Layout(schema, settings)
    with _open(path, encoding) as text:
        numbered = (
            (n, line.rstrip("\n").encode("utf-8", "surrogateescape")) for n, line in enumerate(text, 1)
        )
        lines = (pair for pair in numbered if pair[1].strip())
        first = True
        while block := list(islice(lines, 100_000)):
            if first:
                head = block[0][1].decode(errors="replace")
                found = layout.mapping.find(head.split(layout.splitter.separator(head)))
                if not head.startswith("{") and not layout.mapping.lacking(found):
                    layout.columns = found
                    del block[0]
                first = False
            yield layout.parse(str(path), None, [n for n, _ in block], [v for _, v in block], now_ms)


def read_areas(path: str | Path, *, encoding: str = "utf-8") -> dict[str, str]:
    """Province to area. Raises UserError."""
    chunks = read_file(path, _AREAS, Settings.model_construct(), encoding=encoding, now_ms=0)
    return {row[0]: row[1] for chunk in chunks for row in chunk.rows}


def read_ids(path: str | Path, *, encoding: str = "utf-8") -> list[str]:
    """A list of users, one a line. Raises UserError."""
    chunks = read_file(path, _IDS, Settings.model_construct(), encoding=encoding, now_ms=0)
    return [row[0] for chunk in chunks for row in chunk.rows]


def read_text(path: str | Path, *, encoding: str = "utf-8") -> str:
    """The whole of a small file, such as a task. Raises UserError."""
    with _open(path, encoding) as text:
        return text.read().removeprefix("\ufeff")


@contextmanager
def _open(path: str | Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if str(path) == "-" else stack.enter_context(Path(path).open("rb"))
            data = gzip.GzipFile(fileobj=raw) if str(path).endswith(".gz") else raw
            yield io.TextIOWrapper(data, encoding, "surrogateescape")
    except (OSError, EOFError, zlib.error, LookupError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
