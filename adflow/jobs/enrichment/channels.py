"""What the enrichment job's agents are sent."""

from typing import Any

from adflow.engine.channel import Channel
from adflow.formats.schema import Row
from adflow.jobs.enrichment.pages import FilePage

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
