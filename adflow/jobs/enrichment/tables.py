"""The enrichment job's tables, and what its agents are sent."""

from typing import Any

from adflow.engine.channel import Channel
from adflow.engine.state.table import Retention, Spread, Table
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import FilePage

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

# From the worker that reads a resource file. All go to one shard, whose order says which line is the later.
LOADING_SHARD = 0
FILE_BEGIN: Channel[dict[str, Any]] = Channel("load_resources", "begin")
FILE_PAGES: Channel[FilePage] = Channel("load_resources", "pages")
FILE_END: Channel[dict[str, Any]] = Channel("load_resources", "end")

# To the shard of the key.
EVENTS: Channel[Row] = Channel("join", "events")
# An item is a key, and one version of its resource row.
RESOURCE_ROWS: Channel[tuple[str, Row]] = Channel("join", "rows")
# To every shard. An item is a file's name, and how far it has loaded.
FILE_STATES: Channel[tuple[str, dict[str, Any]]] = Channel("join", "files")
