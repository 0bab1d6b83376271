"""Opens a path as the plain files that it holds: a folder is listed, and an archive is unpacked.

A folder may be as Spark and Hive leave it: parts beside markers, in `key=value` folders.
"""

import bz2
import gzip
import io
import logging
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from adflow.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIB = 1024 * 1024
# `Part.stream.peek()` gives this much of the start of a file, which is more than a record.
_HEAD_BYTES = 256 * 1024
_MAX_LAYERS = 3
_MAX_ZIP_MEMBERS = 10_000
# Data may unpack to this size whatever its ratio. The ratio for a stream is just over what gzip can reach.
_FREE_BYTES = 256 * MIB
_MAX_STREAM_RATIO = 1100
_MAX_ZIP_RATIO = 200

DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": zstd.open,
}
# How each kind of file starts. Any other file is read as text.
_READABLE = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "Parquet": rb"PAR[1E][\x00-\x08\x0e-\x1f]",
    "Avro": rb"Obj\x01.{0,2000}?avro\.",
}
_EXPORT = "export its records as CSV, JSON or Parquet"
_UNREADABLE = {
    "a PDF document": (rb"%PDF-\d", _EXPORT),
    "an image": (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|RIFF....WEBP", _EXPORT),
    "an HTML or XML document": (rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)\b", _EXPORT),
    "an old .xls workbook, or an Office file with a password": (rb"\xd0\xcf\x11\xe0", "save it as .xlsx"),
    "an OpenDocument file": (rb"PK.{28}mimetypeapplication/vnd\.oasis", "save it as .xlsx"),
    "an SQLite database": (rb"SQLite format 3\x00", _EXPORT),
    "a DuckDB database": (rb".{8}DUCK.\x00", _EXPORT),
    "an ORC file": (rb"ORC.{0,8}[\x00\x02-\x08]", _EXPORT),
    "an Arrow or Feather file": (rb"ARROW1\x00", _EXPORT),
    "a Hadoop sequence file": (rb"SEQ[\x04-\x06]", _EXPORT),
    "a Python pickle": (rb"\x80[\x04\x05]\x95", _EXPORT),
    "a tar archive": (rb".{257}ustar[\x00 ]", "unpack it, and name the folder"),
    "a 7z or RAR archive": (rb"7z\xbc\xaf|Rar!\x1a", "unpack it, and name the folder"),
    "compressed with Hadoop's deflate": (rb"x[\x9c\xda].{0,200}?[\x00-\x08]", "write it with gzip"),
    "compressed with LZ4 or Snappy": (rb"\x04\x22\x4d\x18|\xff\x06\x00\x00sNaPpY|\x82SNAPPY", "unpack it"),
}

log = logging.getLogger(__name__)

_MAX_DEPTH = 16
# These tables keep replaced files beside the current ones, so reading every file would count rows twice.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".metadata.json": "Iceberg"}
_UNFINISHED = (".tmp", "._COPYING_", ".inprogress")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|manifest)(\.\w+)?", re.IGNORECASE)


class Part(NamedTuple):
    """One file that is neither compressed nor an archive."""

    name: str
    # "text", "Parquet", "Avro" or "workbook".
    kind: str
    stream: io.BufferedReader
    # The values of the `key=value` folders that it lies in.
    fields: dict[str, str | None]


def name_of(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path).encode(errors="replace").decode()


def open_parts(path: str | Path, on_progress: Callable[[float], None] | None = None) -> Iterator[Part]:
    """Each part is open until the next is asked for. "-" is standard input. Raises UserError.

    `on_progress` is told the share of the bytes that have been read, unless their number is unknown.
    """
    try:
        is_folder = path != "-" and Path(path).is_dir()
        paths: list[Any] = list_folder(Path(path)) if is_folder else [path]
        total = 0 if path == "-" else sum(Path(each).stat().st_size for each in paths)
        done = 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            if on_progress and total:
                on_progress(min(done / total, 1))

        for each in paths:
            fields = folder_fields(name_of(each).split("/"))
            with ExitStack() as stack:
                file = sys.stdin.buffer if each == "-" else stack.enter_context(Path(each).open("rb"))
                stream = _buffered(file, count, can_seek=each != "-" and file.seekable())
                yield from _unpack(name_of(each), stream, fields, lambda: done, layers=0)
    except OSError as error:
        raise UserError(f"cannot read {name_of(error.filename or path)}: {error.strerror}") from None


@contextmanager
def damage_named(name: str, kind: str) -> Iterator[None]:
    """Turns whatever a library raises for a damaged file into a UserError, and a missing library too."""
    try:
        yield
    except UserError:
        raise
    except ModuleNotFoundError as error:
        raise UserError(
            f"{name} is a {kind} file, which needs {error.name}; install it with: pip install '.[all]'"
        ) from None
    except Exception as error:
        cause = ascii(str(error)[:200])[1:-1] or type(error).__name__
        raise UserError(f"{name} is a damaged or unfinished {kind} file: {cause}") from None


def _unpack(
    name: str,
    stream: io.BufferedReader,
    fields: dict[str, str | None],
    bytes_read: Callable[[], int],
    layers: int,
) -> Iterator[Part]:
    kind = _kind_of(name, stream.peek())
    if kind in ("text", "Avro"):
        yield Part(name, kind, stream, fields)
    elif kind == "Parquet":
        with _seekable(name, stream) as whole:
            yield Part(name, kind, whole, fields)
    elif layers == _MAX_LAYERS:
        raise UserError(f"{name} is packed over {_MAX_LAYERS} times; unpack it first")
    elif kind == "zip":
        with _seekable(name, stream) as whole:
            yield from _unzip(name, whole, fields, bytes_read, layers + 1)
    else:
        _check_start(name, kind, stream.peek())
        with DECOMPRESSORS[kind](stream) as file:
            yield from _unpack(name, _limited(name, kind, file, bytes_read), fields, bytes_read, layers + 1)


def _kind_of(name: str, head: bytes) -> str:
    for description, (start, advice) in _UNREADABLE.items():
        if re.match(start, head, re.DOTALL):
            raise UserError(f"{name} is {description}, which adflow does not read; {advice}")
    return next((kind for kind, start in _READABLE.items() if re.match(start, head, re.DOTALL)), "text")


def _unzip(
    name: str,
    stream: io.BufferedReader,
    fields: dict[str, str | None],
    bytes_read: Callable[[], int],
    layers: int,
) -> Iterator[Part]:
    with damage_named(name, "zip or workbook"):
        archive = zipfile.ZipFile(stream)
    members = {member.filename: member for member in archive.infolist()}
    if len(members) > _MAX_ZIP_MEMBERS:
        raise UserError(f"{name} holds over {_MAX_ZIP_MEMBERS:,} files; unpack it, and name the folder")
    if len(members) < len(archive.infolist()):
        raise UserError(f"{name} holds two files of the same name; unpack it, and name the folder")
    unpacked = sum(member.file_size for member in members.values())
    _check_ratio(name, unpacked, stream.seek(0, io.SEEK_END), _MAX_ZIP_RATIO)
    if "[Content_Types].xml" in members:
        if not any(re.fullmatch(r"xl/workbook\d*\.xml", inner) for inner in members):
            raise UserError(f"{name} is an Office file that adflow does not read; save its table as .xlsx")
        yield Part(name, "workbook", stream, fields)
        return
    for inner, member in sorted(members.items()):
        steps, full_name = inner.split("/"), f"{name}/{name_of(inner)}"
        if not member.file_size or not all(is_data(name, step) for step in steps):
            continue
        if member.flag_bits & 1:
            raise UserError(f"{full_name} has a password; unpack it first")
        with damage_named(full_name, "zip"):
            file = archive.open(member)
        with file:
            content = _limited(full_name, "zip", file, bytes_read)
            yield from _unpack(full_name, content, fields | folder_fields(steps), bytes_read, layers)


def _check_ratio(name: str, unpacked: int, packed: int, ratio: int) -> None:
    if unpacked > max(_FREE_BYTES, packed * ratio):
        raise UserError(
            f"{name} unpacks to over {_FREE_BYTES // MIB} MiB and over {ratio:,} times its size; "
            "if that is right, unpack it first"
        )


def _check_start(name: str, kind: str, head: bytes) -> None:
    """Unpack the start of a file without parsing it, so that one far past the limit is refused at once."""
    unpacked = 0
    # The head ends in mid-stream, so this nearly always fails. Real damage is reported when it is read.
    with suppress(Exception), DECOMPRESSORS[kind](io.BytesIO(head)) as file:
        while unpacked <= max(_FREE_BYTES, len(head) * _MAX_STREAM_RATIO) and (data := file.read(MIB)):
            unpacked += len(data)
    _check_ratio(name, unpacked, len(head), _MAX_STREAM_RATIO)


def _limited(name: str, kind: str, file: IO[bytes], bytes_read: Callable[[], int]) -> io.BufferedReader:
    """The unpacked data, as a stream that raises UserError if it is damaged or grows past the limit."""
    unpacked = 0

    def count(size: int) -> None:
        nonlocal unpacked
        unpacked += size
        _check_ratio(name, unpacked, bytes_read(), _MAX_STREAM_RATIO)

    return _buffered(file, count, can_seek=False, guard=lambda: damage_named(name, kind))


@contextmanager
def _seekable(name: str, stream: io.BufferedReader) -> Iterator[io.BufferedReader]:
    """Parquet and zip keep their index at the end, so a stream of either is first copied to a file."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        try:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
        except OSError as error:
            raise UserError(f"cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}") from None
        yield _buffered(copy, lambda size: None, can_seek=True)


def _buffered(
    file: Any, on_read: Callable[[int], None], *, can_seek: bool, guard: Callable[[], Any] = ExitStack
) -> io.BufferedReader:
    """The file as a stream that tells `on_read` the size of each read, which it makes inside `guard`."""

    class Counted(io.RawIOBase):
        def readable(self) -> bool:
            return True

        def seekable(self) -> bool:
            return can_seek

        def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
            return int(file.seek(offset, whence)) if can_seek else super().seek(offset, whence)

        def readinto(self, buffer: Any) -> int:
            with guard():
                size: int = file.readinto(buffer)
            on_read(size)
            return size

    return io.BufferedReader(Counted(), _HEAD_BYTES)


def list_folder(folder: Path) -> list[Path]:
    """The data files in the folder and below it, by name, without empty ones. Raises UserError or OSError."""
    return list(_walk(folder, 0))


def is_data(folder: str, name: str) -> bool:
    """Whether a file or subfolder can hold records, and is no marker, checksum or unfinished part.

    Raises UserError for the mark of a table whose files cannot be read one by one.
    """
    for mark, table_format in _TABLE_FORMATS.items():
        if name.endswith(mark):
            raise UserError(
                f"{folder} belongs to a {table_format} table, whose files also hold deleted rows; "
                "export the table as Parquet or CSV"
            )
    if name == "_temporary" or name.endswith(_UNFINISHED):
        log.warning("%s: %r is still being written, or was never finished, and is left out", folder, name)
        return False
    if _ABOUT_THE_DATA.fullmatch(name):
        log.warning("%s: %r is left out, since its name says that it holds no records", folder, name)
        return False
    is_hidden = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return not is_hidden and not name.endswith(("_$folder$", ".crc"))


def folder_fields(steps: Sequence[str]) -> dict[str, str | None]:
    """The values that the `key=value` folders of a path give to each record of the file at its end."""
    pairs = (step.partition("=") for step in steps[:-1])
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    if depth > _MAX_DEPTH:
        raise UserError(
            f"{folder} is over {_MAX_DEPTH} folders deep; does a link lead back to its own folder?"
        )
    for path in sorted(folder.iterdir()):
        if not is_data(str(folder), path.name):
            continue
        if path.is_dir():
            yield from _walk(path, depth + 1)
        elif path.stat().st_size:
            yield path
