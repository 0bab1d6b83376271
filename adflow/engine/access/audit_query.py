"""The audit: every source's entries on every shard, merged, newest first."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from difflib import get_close_matches
from heapq import merge
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Annotated, Any

from adflow.engine.access.audit import Action, Entry, Source, in_order
from adflow.engine.access.forget import forgettings
from adflow.engine.access.tokens import token_changes
from adflow.engine.days.closer import CLOSED_THROUGH
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Limit, about, money_text
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote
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


def audit_part(view: View, after: str, limit: int, filters: dict[str, list[str]]) -> dict[str, Any]:
    """The entries that pass, and the `people` of all those that were looked at. Actors are given folded."""
    sources: list[Source] = [_closings, token_changes, forgettings]
    sources += chain.from_iterable(declared("audit", "SOURCES").values())
    found: list[Any] = []
    people: set[str | None] = set()
    for entry in merge(*(source(view, after) for source in sources), key=attrgetter("position")):
        people |= {entry.actor, entry.target if entry.action == "create_token" else None}
        fields = {"action": entry.action, "actor": (entry.actor or "").casefold(), "target": entry.target}
        if all(fields[name] in values for name, values in filters.items()):
            found.append((entry.position, entry._asdict()))
            if len(found) == limit:
                break
    return {"entries": found, "people": list(filter(None, people))}


async def audit(
    cluster: Cluster,
    *,
    action: Annotated[AnyOf[Action], about("Only these actions.")] = (),
    actor: Annotated[
        AnyOf[str], about("Only what was done with the tokens of these names, in any case.")
    ] = (),
    target: Annotated[AnyOf[str], about("Only these users, days, versions or tokens' names.")] = (),
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    page = Page(limit, cursor)
    given = {"action": action, "actor": [name.casefold() for name in actor], "target": target}
    filters = {name: list(map(str, values)) for name, values in given.items() if values}
    parts = await cluster.gather(audit_part, page.after, page.fetch, filters)
    rows, next_ = page.cut([_add_up([part["entries"] for part in parts])])
    if not (cursor or next_):
        # Every entry has been looked at.
        _require_known(actor, {name.casefold(): name for part in parts for name in part["people"]})
    return {"audit": [entry for _, entry in rows], "next": next_}


def _require_known(actors: Iterable[str], known: dict[str, str]) -> None:
    for actor in actors:
        if actor.casefold() not in known:
            nearest = [quote(known[name]) for name in get_close_matches(actor.casefold()[:100], known)]
            offer = f"; did you mean {' or '.join(nearest)}?" if nearest else ""
            raise UserError(f"actor: the audit knows no {quote(actor)}{offer}")


def _add_up(parts: list[list[Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A change that reaches every shard has an entry on each, with that shard's share of the clicks."""
    for position, rows in groupby(merge(*parts, key=itemgetter(0)), key=itemgetter(0)):
        entry, *others = (entry for _, entry in rows)
        for other in others:
            for name in ("taken_back", "restored", "clicks"):
                if other[name] is not None:
                    entry[name] = (entry[name] or 0) + other[name]
            if other["amount"] is not None:
                entry["amount"] = money_text(Decimal(entry["amount"] or 0) + Decimal(other["amount"]))
            entry["settled"] &= other["settled"]
        del entry["id"]
        yield position, entry
