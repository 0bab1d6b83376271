"""What a folder of resource files holds. Every function here may block."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from adflow.errors import UserError

# Half a surrogate pair stands for a byte of a name that is not UTF-8.
_UNSTORABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")


class File(NamedTuple):
    # As it is stored and shown.
    name: str
    path: str
    # Its size and times, which change whenever its content does.
    stamp: str


def scan(folder: Path) -> list[File]:
    """By name, without hidden files, `.tmp` files and folders. Raises UserError."""
    try:
        with os.scandir(folder) as entries:
            files = [
                File(_UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], entry.name), entry.path, stamp)
                for entry in entries
                if not (entry.name.startswith(".") or entry.name.endswith(".tmp"))
                and (stamp := stamp_of(entry.path))
            ]
    except OSError as error:
        raise UserError(f"cannot list the resource folder {folder}: {error.strerror}") from None
    return sorted(files)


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
