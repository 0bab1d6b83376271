"""The declaration of a table, and how its keys are spelled."""

from dataclasses import dataclass
from enum import Enum
from zlib import crc32


class Retention(Enum):
    """How long rows stay. The key of an OPEN or HISTORY table starts with the day."""

    OPEN = "until the day closes"
    HISTORY = "for the days of history"
    ALWAYS = "until a rule deletes them"


@dataclass(frozen=True, eq=False)
class Table:
    """A table of JSON values. A row must stay well under 900 kB, to fit in a changelog record."""

    name: str
    # One ASCII character, stored before every key. Never change or reuse one.
    code: str
    key: tuple[str, ...]
    help: str
    keep: Retention = Retention.ALWAYS
    # Logged to the results topic, which the outputs follow, and not to the changelog. Never change it.
    result: bool = False


def join_key(*parts: str) -> str:
    """Ids hold no control character, so a tab keeps parts apart and sorts a key before its extensions."""
    return "\t".join(parts)


def split_key(key: str) -> list[str]:
    return key.split("\t")


def shard_of(id_: str, shards: int) -> int:
    """The shard that an id lives in. Stored state depends on it."""
    return crc32(id_.encode()) % shards
