"""Queries over the engine's own tables, and what the jobs' queries share.

A query is an async function of a `Cluster`. It runs local queries on the shards and merges their results into
an answer. Its keyword-only parameters are those of its route, which checks them against their types.
"""

from adflow.engine.queries.builtin import (
    calendar_part,
    closed_through_part,
    expired_part,
    rejects_part,
    table_row_part,
    table_rows_part,
    table_size_part,
)

LOCAL_QUERIES = (
    closed_through_part,
    calendar_part,
    expired_part,
    rejects_part,
    table_row_part,
    table_rows_part,
    table_size_part,
)
