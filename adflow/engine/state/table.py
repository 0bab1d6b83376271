"""The declaration of a table, and how its keys are spelled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from zlib import crc32


class Retention(Enum):
    """How long rows stay. The key of an OPEN or HISTORY table starts with the day."""

    OPEN = "until the day closes"
    HISTORY = "for the days of history"
    GOOD = "for good"
    ALWAYS = "until an agent deletes them"


class Spread(Enum):
    """Where the rows of a table lie when no part of their key chooses the shard."""

    SUMMED = "each shard counts its own share, and the shares add up"
    COPIED = "every shard has the same row"
    LOCAL = "each shard has rows about its own share of the other tables"
    INPUT_PARTITION = "on the shard that reads the input partition"
    FIRST_SHARD = "on shard 0"


# By code, since a query names a table to another worker by that.
DECLARED: dict[str, "Table"] = {}


@dataclass(frozen=True, eq=False)
class Table:
    """A table of JSON values, or of bytes. A row must stay under 900 kB, to fit in a changelog record."""

    name: str
    # One ASCII character, stored before every key. Never change or reuse one.
    code: str
    key: tuple[str, ...]
    help: str
    keep: Retention = Retention.ALWAYS
    # Whether its changes go to the results topic, which sinks read, or to the changelog. Never change it.
    result: bool = False
    # The part of the key whose `shard_of` holds the row, or else how the rows are spread.
    sharded_by: str | Spread = field(kw_only=True)
    # For a table whose rows differ much in size: how many plain rows' work it is to handle a row.
    weigh: Callable[[Any], int] = field(default=lambda row: 1, kw_only=True)
    is_binary: bool = field(default=False, kw_only=True)
    # Whether its values go to the archive topic alone. A worker then stores only the offset of each, and
    # has no rows to scan: read a value with `Shard.fetch` or `Cluster.fetch`.
    is_archived: bool = field(default=False, kw_only=True)
    # For a table whose rows are worked out from other tables when someone looks at it. Given a view, the
    # first parts of a key and a key to start after, it gives what `View.inspect` does.
    derive: Callable[[Any, Sequence[str], str], Iterator[tuple[str, Any]]] | None = field(
        default=None, kw_only=True
    )

    def __post_init__(self) -> None:
        DECLARED[self.code] = self

    @property
    def log(self) -> str:
        """The kind of topic that its rows are written to."""
        return "archive" if self.is_archived else "results" if self.result else "changelog"

    def shard_for(self, key: Sequence[str], shards: int) -> int | None:
        """The one shard that can hold the row with these key parts, or None if any may."""
        if isinstance(self.sharded_by, str) and self.key.index(self.sharded_by) < len(key):
            return shard_of(key[self.key.index(self.sharded_by)], shards)
        return 0 if self.sharded_by is Spread.FIRST_SHARD else None


def join_key(*parts: str) -> str:
    """Join by tabs. No id holds one, and a key then sorts right before the keys that start with it."""
    return "\t".join(parts)


def split_key(key: str) -> list[str]:
    return key.split("\t")


def shard_of(id_: str, shards: int) -> int:
    """The shard that an id lives in. Stored state depends on it."""
    return crc32(id_.encode()) % shards
