"""The jobs. Each is a folder of `adflow/jobs/`, and no other module imports one.

A job declares each of its sides in a module of a fixed name. Only `agents` is required.

    agents    build(settings) gives its agents, tables and local queries
    outputs   its Redis keys and SQL tables
    routes    its HTTP routes
    metrics   its Prometheus metrics
    cli       its commands
    report    its subcommand of `adflow report`
    services  what a worker runs for it beside the agents
    verify    its recount for `adflow verify`
    check     its findings for `adflow check`
    demo      what `adflow demo` sets up for it
    audit     its entries of `adflow audit`
    privacy   what `adflow forget` deletes of a user, and what remains
    migrations  the steps that bring its rows from one stored format to the next
    repartition  how its tables move to another number of shards, where their keys do not say

A module is imported when it is first asked for, so a command pays only for the libraries that it uses.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

JOBS = (
    "clicks",
    "searches",
    "enrichment",
    "sessions",
)


def declared(module: str, name: str) -> dict[str, Any]:
    """By job, the value of `name` in its `module`. A job that has no such module or name is left out."""
    paths = {job: f"adflow.jobs.{job}.{module}" for job in JOBS}
    modules = {job: import_module(path) for job, path in paths.items() if find_spec(path)}
    return {job: getattr(found, name) for job, found in modules.items() if hasattr(found, name)}
