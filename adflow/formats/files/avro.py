"""The records of an Avro container file, as objects.

fastavro decodes the records. The blocks around them are read here, since it would unpack one of any size.
"""

import io
import zlib
from collections.abc import Iterator
from typing import Any

from adflow.errors import UserError
from adflow.formats.files.opening import DECOMPRESSORS, MIB, Part, damage_named
from adflow.formats.rejects import quote

_MAX_BLOCK_BYTES = 64 * MIB
_RUN_RECORDS = 512
_SYNC_BYTES = 16
_STREAM_CODECS = {"bzip2": "bzip2", "xz": "xz", "zstandard": "zstd"}


def read_avro(part: Part) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Runs of records, each with its size in bytes. Raises UserError."""
    with damage_named(part.name, "Avro"):
        from fastavro import schemaless_reader

        from adflow.formats.avro_schema import load_schema, prepare_schema

        def read(stream: Any, schema: Any) -> Any:
            return schemaless_reader(stream, schema, None, handle_unicode_errors="surrogateescape")

        # The header has to lie within the start of the file, which bounds what it can ask for.
        header = io.BytesIO(part.stream.peek())
        header.seek(4)
        about = read(header, {"type": "map", "values": "bytes"})
        sync = part.stream.read(header.tell() + _SYNC_BYTES)[-_SYNC_BYTES:]
        written = load_schema(about["avro.schema"])
        try:
            schema = prepare_schema(written)
        except ValueError as error:
            raise UserError(f"the Avro schema of {part.name} {error}") from None
        codec = about.get("avro.codec", b"null").decode()
        while part.stream.peek(1):
            count, size = read(part.stream, "long"), read(part.stream, "long")
            if not 0 <= size <= _MAX_BLOCK_BYTES:
                raise ValueError(f"a block claims {size:,} bytes; the limit is {_MAX_BLOCK_BYTES // MIB} MiB")
            packed = part.stream.read(size)
            if part.stream.read(_SYNC_BYTES) != sync:
                raise ValueError("a block does not end with the file's marker")
            data = _unpack(part.name, codec, packed)
            block = io.BytesIO(data)
            for start in range(0, count, _RUN_RECORDS):
                before = block.tell()
                records = [read(block, schema) for _ in range(min(_RUN_RECORDS, count - start))]
                yield records, block.tell() - before
            if block.tell() != len(data):
                raise ValueError("a block is longer than its records")


def _unpack(name: str, codec: str, packed: bytes) -> bytes:
    data: bytes | None = packed
    if codec == "deflate":
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, _MAX_BLOCK_BYTES + 1)
    elif codec in _STREAM_CODECS:
        data = DECOMPRESSORS[_STREAM_CODECS[codec]](io.BytesIO(packed)).read(_MAX_BLOCK_BYTES + 1)
    elif codec == "snappy":
        import cramjam

        snappy, body, checksum = cramjam.snappy, packed[:-4], packed[-4:]
        data = (
            bytes(snappy.decompress_raw(body))
            if snappy.decompress_raw_len(body) <= _MAX_BLOCK_BYTES
            else None
        )
        if data is not None and zlib.crc32(data) != int.from_bytes(checksum):
            raise ValueError("a block does not match its checksum")
    elif codec != "null":
        raise UserError(f"{name} is Avro packed with {quote(codec)}, which adflow does not read; use deflate")
    if data is None or len(data) > _MAX_BLOCK_BYTES:
        raise UserError(f"{name} has an Avro block of over {_MAX_BLOCK_BYTES // MIB} MiB; write smaller ones")
    return data
