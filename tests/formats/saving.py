"""One list of records, saved in each format by that format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import cramjam
import fastavro
import openpyxl
import pyarrow
import pyarrow.parquet

from adflow.formats.files import read_file
from adflow.settings import Settings
from tests.formats.samples import CLICKS, NOW, T

AVRO_SCHEMA = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "province", "type": ["null", "string"]},
        {"name": "city", "type": "string"},
        {"name": "user", "type": "string"},
        {"name": "ad", "type": "long"},
    ],
}


def save(content):
    """Write a file into the current folder."""
    path = Path("input")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, schema=CLICKS, encoding="utf-8", **settings):
    """The rows, and the line and reason of each reject."""
    chunks = list(read_file(path, schema, Settings(**settings), encoding=encoding, now_ms=NOW))
    rejects = [(chunk.offsets[index], reason) for chunk in chunks for index, reason, _ in chunk.rejects]
    return [row for chunk in chunks for row in chunk.rows], rejects


def clicks(count):
    """Records, and the rows that they stand for."""
    records = [
        {
            "time": datetime.fromtimestamp(T // 1000 + number, UTC),
            "province": "北京" if number % 3 else None,
            "city": 'a "b", {c}',
            "user": f"00{number}",
            "ad": number % 7,
        }
        for number in range(count)
    ]
    rows = [
        (T + 1000 * number, "北京" if number % 3 else "unknown", 'a "b", {c}', f"00{number}", str(number % 7))
        for number in range(count)
    ]
    return records, rows


def as_csv(records):
    out = io.StringIO()
    writer = csv.DictWriter(out, records[0])
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def as_json(value, **options):
    return json.dumps(value, default=datetime.isoformat, ensure_ascii=False, **options).encode()


def as_parquet(records, **options):
    out = io.BytesIO()
    table = records if isinstance(records, pyarrow.Table) else pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, out, **options)
    return out.getvalue()


def as_avro(records, schema=AVRO_SCHEMA, **options):
    out = io.BytesIO()
    fastavro.writer(out, schema, records, sync_marker=b"0123456789abcdef", **options)
    return out.getvalue()


def as_workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append([cell.replace(tzinfo=None) if isinstance(cell, datetime) else cell for cell in row])
    book.save(out)
    return out.getvalue()


def as_zip(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


FORMATS = {
    "parquet": lambda records: as_parquet(records, row_group_size=700),
    "parquet from Spark": lambda records: as_parquet(
        records, use_deprecated_int96_timestamps=True, store_schema=False
    ),
    **{
        f"avro {codec}": lambda records, codec=codec: as_avro(records, codec=codec)
        for codec in ("null", "deflate", "snappy", "bzip2", "xz", "zstandard")
    },
    "xlsx": lambda records: as_workbook(Clicks=[["Title"], [], records[0], *map(dict.values, records)]),
    "json array": as_json,
    "indented array": lambda records: as_json(records, indent=2).replace(b"\n", b"\r\n"),
    "arrays by line": lambda records: as_json(records[:2]) + b"\n" + as_json(records[2:]),
    "indented objects": lambda records: b"\n".join(as_json(record, indent=1) for record in records),
    "joined objects": lambda records: b"".join(map(as_json, records)),
    "joined files of lines": lambda records: (
        b"\n".join(map(as_json, records[:2])) + b"\n".join(map(as_json, records[2:]))
    ),
    "utf-16 array": lambda records: as_json(records).decode().encode("utf-16"),
    "utf-16 big-endian": lambda records: ("\ufeff" + as_csv(records).decode()).encode("utf-16-be"),
    "gzip": lambda records: gzip.compress(as_csv(records)),
    "bzip2": lambda records: bz2.compress(as_csv(records[:2])) + bz2.compress(as_csv(records[2:])),
    "xz": lambda records: lzma.compress(as_json(records)),
    "zstd": lambda records: zstd(as_csv(records[:2])) + zstd(as_csv(records[2:])),
    "gzipped parquet": lambda records: gzip.compress(as_parquet(records)),
    "zip": lambda records: as_zip(
        {
            "out/b.parquet": as_parquet(records[2:]),
            "out/a.csv.gz": gzip.compress(as_csv(records[:2])),
            "out/_SUCCESS": "",
            "__MACOSX/out/._a.csv.gz": b"\x00\x05\x16\x07",
        }
    ),
}
