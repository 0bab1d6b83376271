"""The backup file. Every later release must read each version that was ever written.

Version 1 is the line `adflow backup 1`, a Zstandard stream, and the SHA-256 of both. The stream holds a line
of JSON, and then pages. A page is a `_PAGE` struct, its keys and its values, each parted by line breaks.
"""

import hashlib
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

import orjson

from adflow.admin.moving.snapshot import Page
from adflow.errors import UserError
from adflow.runtime.manifest import FORMAT_VERSION, Manifest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION = 2
_FIRST_LINE = re.compile(rb"adflow backup (\d{1,6})\n")
# The shard, whether it holds messages, and the bytes of the keys and of the values. All zeros end the pages.
# Each key ends with a line feed but the last, and so did each value in version 1. From version 2 on, the
# values follow their lengths, as 32-bit numbers, and a page whose shard is `REJECTS` holds rejects.
_PAGE = struct.Struct(">H?II")
_DIGEST_BYTES = 32
_READ_BYTES = 1 << 20


@dataclass
class Header:
    """The names of the fields are stored."""

    app_id: str
    time_ms: int
    # The app's manifest, which has its stored format, its epoch and its pinned settings.
    manifest: Manifest
    # By key of `positions`, what tells the input topic from another of its name.
    inputs: dict[str, Any]


@dataclass
class Backup:
    """A file that is known to be whole."""

    header: Header
    digest: str
    _version: int
    _stream: zstd.ZstdFile

    def pages(self) -> Iterator[Page]:
        while any(sizes := _PAGE.unpack(self._stream.read(_PAGE.size))):
            shard, is_messages, key_bytes, value_bytes = sizes
            keys = self._stream.read(key_bytes).split(b"\n")
            if self._version == 1:
                values = self._stream.read(value_bytes).split(b"\n")
            else:
                lengths = struct.unpack(f">{len(keys)}I", self._stream.read(4 * len(keys)))
                values = list(map(BytesIO(self._stream.read(value_bytes)).read, lengths))
            yield Page(shard, keys, values, is_messages)


@contextmanager
def drafting(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner may read. It takes the place of `path` once the block has ended well."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a plain file; name a file for the backup")
    with _failing(f"cannot write {path}"):
        draft = NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.", suffix=".partial", delete=False)  # noqa: SIM115
    try:
        yield draft
        with _failing(f"cannot write {path}"):
            draft.flush()
            os.fsync(draft.fileno())
            Path(draft.name).replace(path)
    finally:
        with suppress(OSError):  # After a failed write, closing fails too.
            draft.close()
        Path(draft.name).unlink(missing_ok=True)


def write_backup(file: IO[bytes], header: Header, pages: Iterator[Page]) -> int:
    """Gives the number of rows."""
    digest, compressor, rows = hashlib.sha256(), zstd.ZstdCompressor(), 0

    def write(data: bytes) -> None:
        digest.update(data)
        with _failing("cannot write the backup"):
            file.write(data)

    write(b"adflow backup %d\n" % VERSION)
    write(compressor.compress(orjson.dumps(asdict(header)) + b"\n"))
    for page in pages:
        keys, values = b"\n".join(page.keys), b"".join(page.values)
        if keys.count(b"\n") != len(page.keys) - 1:
            raise UserError(f"partition {page.shard} holds a record that adflow did not write")
        sizes = _PAGE.pack(page.shard, page.is_messages, len(keys), len(values))
        lengths = struct.pack(f">{len(page.values)}I", *map(len, page.values))
        write(compressor.compress(sizes + keys + lengths + values))
        rows += 0 if page.is_messages else len(page.keys)
    write(compressor.compress(bytes(_PAGE.size), zstd.ZstdCompressor.FLUSH_FRAME))
    write(digest.digest())
    return rows


@contextmanager
def open_backup(path: Path) -> Iterator[Backup]:
    """Reads the whole file first. Raises UserError unless it is whole, and one that this release can read."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; name one that `adflow backup` wrote")
    with _failing(f"cannot read {path}"):
        file = path.open("rb")
    with file:
        if not (first := _FIRST_LINE.fullmatch(file.readline(100))):
            raise UserError(f"{path} is not a backup of adflow, or its start is damaged")
        _require_known(path, "file version", int(first[1]), VERSION)
        with _failing(f"cannot read {path}"):
            digest = _check_digest(path, file)
        file.seek(first.end())
        with zstd.open(file) as stream:
            header = Header(**orjson.loads(stream.readline()))
            _require_known(path, "format", header.manifest["format"], FORMAT_VERSION)
            yield Backup(header, digest, int(first[1]), stream)


def _check_digest(path: Path, file: IO[bytes]) -> str:
    digest, left = hashlib.sha256(), file.seek(0, os.SEEK_END) - _DIGEST_BYTES
    file.seek(0)
    while left > 0 and (data := file.read(min(left, _READ_BYTES))):
        digest.update(data)
        left -= len(data)
    if file.read() != digest.digest():
        raise UserError(f"{path} is cut short or damaged: its checksum is wrong. Nothing was changed")
    return digest.hexdigest()


def _require_known(path: Path, what: str, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(
            f"{path} was written by a newer adflow, in {what} {found}, and this one reads up to {newest}; "
            "upgrade this one"
        )


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{what} ({error.strerror})") from None
