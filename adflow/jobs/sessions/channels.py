"""What the session job's agents are sent."""

from typing import Any

from adflow.engine.channel import Channel
from adflow.formats.schema import Row

# To the shard of the user. An item is (user, session, time, keyword, and the clicked, ordered and paid
# categories).
ACTIONS: Channel[Row] = Channel("summarise", "actions")
# An item is (user, age, profession, city, sex), or only (user,) for a profile that is deleted.
PROFILES: Channel[Row] = Channel("summarise", "profiles")

# To the shard of the task, from the worker that runs it. An item is (task id, part of its answer, value).
ANSWER_PARTS: Channel[tuple[str, str, Any]] = Channel("keep_results", "parts")
# An item is (task id, its progress or its error).
TASK_STATES: Channel[tuple[str, dict[str, Any]]] = Channel("keep_results", "states")
# To every shard. An item is (forgotten users, the key of the stored answers after which to go on).
FORGOTTEN: Channel[tuple[list[str], str]] = Channel("keep_results", "forgotten")
