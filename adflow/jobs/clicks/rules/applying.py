"""A request's rules file: it is checked, sent through Kafka, and answered with its effect.

A request holds the text of the file and of its lists. Their names are only keys, and no path is opened.
"""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, about
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.commands import CommandId, Reason
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.rule_changes import minute_days_part, packed_rules_part, rule_request_part
from adflow.jobs.clicks.queries.rules import judging_state, moved_by
from adflow.jobs.clicks.rules.advice import mapped_fields, require_mapped, warnings_about
from adflow.jobs.clicks.rules.conditions import count_items, stored_lists
from adflow.jobs.clicks.rules.disk import starting_rules
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.rules.rulebook import apply_messages
from adflow.web.changes import wait_for
from adflow.web.cluster import WorkerCluster

# The largest lists take a round for each of about 150 parts.
_WAIT_S = 120
# An answer waits this long for the open days to be judged, and then this long for the counts to follow.
_JUDGE_S, _COUNT_S = 10, 2
_POLL_S = 0.1

Text = Annotated[str, about("The rules file.")]
Lists = Annotated[
    dict[str, str] | None,
    about(
        "The text of each list that the file names. One that is left out is taken from the rules in force."
    ),
]


async def rule_file(cluster: Cluster) -> Answer:
    """Before any rules are applied, the text is that of `adflow rules init`."""
    version, file = await _in_force(cluster)
    lists = await asyncio.to_thread(stored_lists, file)
    return {
        "version": version,
        "text": file.text if version else starting_rules(),
        "lists": [
            {"name": name, "field": field, "test": test, "items": count_items(test, argument)}
            for (name, field, test), argument in lists.items()
        ],
    }


async def read_request(cluster: Cluster, text: str, lists: Lists) -> tuple[RuleFile, list[str]]:
    """The checked file, and the warnings about it. Raises UserError."""
    _, in_force = await _in_force(cluster)
    file = await asyncio.to_thread(parse_rules, text, lists, in_force=in_force)
    require_mapped(file.rules, cluster.settings)
    old_days = sorted({day for part in await cluster.gather(minute_days_part) for day in part})
    return file, warnings_about(file, mapped_fields(cluster.settings), "ADFLOW_CLICK_FIELDS", old_days)


async def apply_rules(
    cluster: WorkerCluster, *, text: Text, lists: Lists = None, reason: Reason, id_: CommandId = None
) -> Answer:
    """`judged` is false if the open days are still being judged, which goes on by itself."""
    file, warnings = await read_request(cluster, text, lists)
    outcome = await _store(cluster, file, id_ or uuid4().hex, reason)
    answer = {"version": outcome["version"], "changed": outcome["changed"], "judged": await _wait(cluster)}
    answer |= {"taken_back": 0, "restored": 0}
    if answer["changed"]:
        answer |= (await moved_by(cluster, [answer["version"]]))[0]
    return answer | {"warnings": warnings, "summary": _summary(answer)}


async def _in_force(cluster: Cluster) -> tuple[int, RuleFile]:
    if (found := await cluster.ask(0, packed_rules_part)) is None:
        raise UnavailableError("The rules changed while they were read; try again")
    version, packed = found
    return version, await asyncio.to_thread(RuleFile.unpack, packed) if version else RuleFile("", ())


async def _store(cluster: WorkerCluster, file: RuleFile, id_: str, reason: str) -> dict[str, Any]:
    """The request's row, once it has a version."""
    messages = await asyncio.to_thread(
        list, apply_messages(file, id_, reason, cluster.now_ms(), cluster.actor)
    )
    known = await cluster.ask(0, rule_request_part, id_)
    if known["request"] and known["request"]["digest"] != file.digest:
        raise UserError("id: other rules were sent with it; give these an id of their own")
    if not known["request"] and known["newest"] and known["newest"]["digest"] == file.digest:
        return {"version": known["newest"]["version"], "changed": False}
    state = "Kafka has not confirmed the rules, which may still take effect"
    try:
        async with asyncio.timeout(_WAIT_S):
            for channel, shard, items in messages:
                await cluster.worker.send(channel, shard, items)
            state = "The rules are queued and will take effect, but no worker has reached them yet"
            return await wait_for(lambda: _numbered_request(cluster, id_))
    except TimeoutError:
        raise UnavailableError(f"{state}; applying them again is harmless") from None


async def _numbered_request(cluster: Cluster, id_: str) -> dict[str, Any] | None:
    row: dict[str, Any] | None = (await cluster.ask(0, rule_request_part, id_))["request"]
    return row if row and row["version"] is not None else None


async def _wait(cluster: Cluster) -> bool:
    """Whether the open days have been judged by the newest version, after a short wait for that."""
    deadline, judged = monotonic() + _JUDGE_S, False
    while monotonic() < deadline:
        with suppress(UnavailableError):
            newest = (await cluster.ask(0, rule_request_part, ""))["newest"]
            judged = await judging_state(cluster) == (newest["version"] if newest else 0, True)
            if judged and not (await ledger(cluster))["in_flight"]:
                break
            if judged:
                deadline = min(deadline, monotonic() + _COUNT_S)
        await asyncio.sleep(_POLL_S)
    return judged


def _summary(answer: Answer) -> list[str]:
    if answer["changed"]:
        lines = [
            f"Version {answer['version']} is in force.",
            f"Clicks that its marks took back: {answer['taken_back']:,}. Restored: {answer['restored']:,}.",
        ]
    else:
        lines = [f"Nothing changed: these are the rules of version {answer['version']}."]
    if answer["judged"]:
        return [*lines, "The open days have been judged."]
    return [*lines, "The open days are still being judged; `adflow rules show` says when that is done."]
