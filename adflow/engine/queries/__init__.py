"""Answers over the engine's own tables, and what the jobs' answers share.

An answer is an async function of a `Cluster`. Its keyword parameters may be text as a user typed it, and a
bad one raises a UserError that starts with its name.
"""

from adflow.engine.queries.calendar import calendar_part
from adflow.engine.queries.rejects import rejects_part
from adflow.engine.queries.tables import table_row_part, table_rows_part, table_size_part

PROBES = (calendar_part, rejects_part, table_row_part, table_rows_part, table_size_part)
