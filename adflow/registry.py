"""The jobs. Each is a folder of `adflow/jobs/`, and no other module imports one.

A job declares each of its sides in a module of a fixed name. Only `agents` is required. To put a side in
another module, the job's package names that module in `SIDES`.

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

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

JOBS = (
    "clicks",
    "searches",
    "enrichment",
    "sessions",
)
# The click job's further source stages. Each has a ledger and rejects of its own, under its name.
OWN_INPUTS = ("impressions", "conversions")


def declared(side: str, name: str, jobs: Sequence[str] = ()) -> dict[str, Any]:
    """By job, the value of `name` in its module for `side`. A job that has none is left out."""
    values = {}
    for job in jobs or JOBS:
        package = import_module(f"adflow.jobs.{job}")
        path = f"{package.__name__}.{getattr(package, 'SIDES', {}).get(side, side)}"
        if find_spec(path) and hasattr(module := import_module(path), name):
            values[job] = getattr(module, name)
    return values
