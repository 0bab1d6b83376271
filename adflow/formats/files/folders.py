"""Folders as Spark and Hive leave them: parts beside markers, in `key=value` folders."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from adflow.errors import UserError

log = logging.getLogger(__name__)

_MAX_DEPTH = 16
# These tables keep replaced files beside the current ones, so reading every file would count rows twice.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", ".metadata.json": "Iceberg"}
_UNFINISHED = (".tmp", "._COPYING_", ".inprogress")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|manifest)(\.\w+)?", re.IGNORECASE)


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
