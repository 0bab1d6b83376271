"""The audit: every source's entries on every shard, merged, newest first."""

from collections.abc import Iterator
from heapq import merge
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter
from typing import Annotated, Any

from adflow.engine.access.audit import Action, Entry, Source, in_order
from adflow.engine.access.forget import forgettings
from adflow.engine.access.tokens import token_changes
from adflow.engine.days.closer import CLOSED_THROUGH
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Limit, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.registry import declared


def _closings(view: View, after: str) -> list[Entry]:
    """One entry for all the jobs that a command has closed."""
    by_command: dict[tuple[Any, ...], dict[str, Any]] = {}
    for key, row in view.rows(CLOSED_THROUGH).scan():
        job, day = split_key(key)
        origin = row.get("origin") or {"time_ms": row["closed_ms"], "actor": None, "reason": None}
        by_command.setdefault((origin["time_ms"], origin["actor"], origin["reason"], day), {})[job] = row
    entries = (
        Entry(
            time_ms,
            actor,
            reason,
            "close_days",
            target=day,
            id=min(rows),
            detail=f"Every day through this one, for {', '.join(rows)}.",
            settled=not any(row["waiting"] for row in rows.values()),
        )
        for (time_ms, actor, reason, day), rows in by_command.items()
    )
    return in_order(entries, after)


def audit_part(view: View, after: str, limit: int, filters: dict[str, list[str]]) -> list[Any]:
    sources: list[Source] = [_closings, token_changes, forgettings]
    sources += chain.from_iterable(declared("audit", "SOURCES").values())
    entries = merge(*(source(view, after) for source in sources), key=attrgetter("position"))
    wanted = (e for e in entries if all(getattr(e, name) in values for name, values in filters.items()))
    return [(entry.position, entry._asdict()) for entry in islice(wanted, limit)]


async def audit(
    cluster: Cluster,
    *,
    action: Annotated[AnyOf[Action], about("Only these actions.")] = (),
    actor: Annotated[AnyOf[str], about("Only what was done with the tokens of these names.")] = (),
    target: Annotated[AnyOf[str], about("Only these users, days, versions or tokens' names.")] = (),
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    page, given = Page(limit, cursor), {"action": action, "actor": actor, "target": target}
    filters = {name: list(map(str, values)) for name, values in given.items() if values}
    parts = await cluster.gather(audit_part, page.after, page.fetch, filters)
    rows, next_ = page.cut([_add_up(parts)])
    return {"audit": [entry for _, entry in rows], "next": next_}


def _add_up(parts: list[list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A change that reaches every shard has an entry on each, with that shard's share of the clicks."""
    for position, rows in groupby(merge(*parts, key=itemgetter(0)), key=itemgetter(0)):
        entry, *others = (entry for _, entry in rows)
        for other in others:
            entry["taken_back"] += other["taken_back"]
            entry["restored"] += other["restored"]
            entry["settled"] &= other["settled"]
        del entry["id"]
        yield position, entry
