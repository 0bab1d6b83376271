"""What a folder of resource files holds."""

import stat
from contextlib import suppress
from pathlib import Path

from adflow.errors import UserError


def list_files(folder: Path) -> list[Path]:
    """By name, without hidden and `.tmp` files or folders. Raises UserError."""
    try:
        paths = [path for path in folder.iterdir() if not (path.name[0] == "." or path.suffix == ".tmp")]
    except OSError as error:
        raise UserError(f"cannot list the resource folder {folder}: {error.strerror}") from None
    return sorted((path for path in paths if size_and_time(path)), key=lambda path: path.name)


def size_and_time(path: Path) -> tuple[int, int] | None:
    """None for what is not, or is no longer, a file."""
    with suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None
