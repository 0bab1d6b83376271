"""Queries over the engine's own tables, and what the jobs' queries share.

A query is an async function of a `Cluster`. It runs local queries on the shards and merges their results into
an answer. Its keyword-only parameters are those of its route, which checks them against their types.
"""
