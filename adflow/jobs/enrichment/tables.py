"""The enrichment job's tables."""

from adflow.engine.state.table import Retention, Spread, Table

RESOURCES = Table(
    "resources",
    "5",
    ("day", "int_id", "span"),
    "[[time, file, enodeb_id]] in order of time. Too many for one row are parted into rows with a span.",
    Retention.OPEN,
    sharded_by="int_id",
)
LAST_RESOURCES = Table(
    "last_resources",
    "c",
    ("day", "int_id"),
    "A key's last [time, file, enodeb_id] of a closed day, if the next day had no record yet.",
    Retention.HISTORY,
    sharded_by="int_id",
)
WAITING = Table(
    "waiting_events",
    "6",
    ("number",),
    "[first seen, day, [[int_id, rsrp, time]]], oldest first.",
    sharded_by=Spread.LOCAL,
)

FILES = Table(
    "resource_files",
    "7",
    ("stage", "name"),
    "How far the newest content of a file has loaded.",
    sharded_by=Spread.COPIED,
)
JOIN_STATE = Table(
    "join_state",
    "8",
    ("part",),
    "The queue of waiting events, and how many events have left.",
    sharded_by=Spread.LOCAL,
)

COUNTED = Table(
    "counted_lines",
    "9",
    ("digest",),
    "The last line of a file's content that was counted, under any name.",
    sharded_by=Spread.FIRST_SHARD,
)
