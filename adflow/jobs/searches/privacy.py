"""Forgetting a user deletes no search: without it, the user would be counted a second time."""

from collections.abc import Iterator

from adflow.engine.access.forget import Remnant, days_with_rows
from adflow.engine.state.shard import View
from adflow.jobs.searches.tables import SEARCHERS


def remains(view: View, user: str) -> Iterator[Remnant]:
    if days := days_with_rows(view, "find_searchers", SEARCHERS, user):
        yield Remnant("The keywords that the user searched for on open days", days)
