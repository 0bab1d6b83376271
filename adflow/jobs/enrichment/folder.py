"""What a folder of resource files holds. Every function here may block."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from adflow.errors import UserError

# Half a surrogate pair stands for a byte of a name that is not UTF-8.
_UNSTORABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")
# Hidden and unfinished files, and the markers that Spark and Hadoop leave beside their parts.
_NOT_DATA = re.compile(
    r"\..*|.*(\.tmp|\._COPYING_|_\$folder\$)|_(SUCCESS|temporary|(common_)?metadata|(started|committed)_\d+)",
    re.DOTALL,
)
_MAX_DEPTH = 8


class File(NamedTuple):
    # Its path within the folder, as it is stored and shown.
    name: str
    path: str
    # Its size and times, which change whenever its content does.
    stamp: str


def scan(folder: Path) -> list[File]:
    """The data files, by name, with those in the subfolders that Spark or Hive wrote. Raises UserError."""
    try:
        files = list(_walk(str(folder), ""))
    except OSError as error:
        raise UserError(f"cannot list the resource folder {folder}: {error.strerror}") from None
    return sorted(files)


def _walk(folder: str, above: str) -> Iterator[File]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not _NOT_DATA.fullmatch(entry.name)]
    for entry in entries:
        name = above + storable(entry.name)
        if stamp := stamp_of(entry.path):
            yield File(name, entry.path, stamp)
        elif entry.is_dir() and name.count("/") < _MAX_DEPTH and _is_job_output(Path(entry.path)):
            yield from _walk(entry.path, f"{name}/")


def storable(name: str) -> str:
    """A name is a cell of a stored line, so it may hold no tab or line break."""
    return _UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], name)


def _is_job_output(folder: Path) -> bool:
    """Any other subfolder, such as one of old files, is left alone."""
    return "=" in folder.name or stamp_of(str(folder / "_SUCCESS")) is not None


def list_files(folder: Path) -> list[Path]:
    return [Path(file.path) for file in scan(folder)]


def stamp_of(path: str) -> str | None:
    """None for what is not, or is no longer, a file."""
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 - a Path would double the cost of an idle look at the folder
        if S_ISREG(status.st_mode):
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def hash_content(file: File) -> str:
    """Raises UserError."""
    try:
        with Path(file.path).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:32]
    except OSError as error:
        raise UserError(f"cannot read {file.path}: {error.strerror}") from None
