"""Applying a rules file: it is checked, sent through Kafka, and answered with its effect.

A request holds the text of the file and of its lists. Their names are only keys, and no path is opened.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

import click

from adflow.cli.client import Client, connect
from adflow.cli.file_options import json_option
from adflow.cli.render import print_json, show, warn
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, about
from adflow.engine.state.shard import View
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.operators import CommandId, Reason
from adflow.jobs.clicks.api.rules import judging_state, moved_by, rules_command
from adflow.jobs.clicks.api.shared import POLL_S, LiveCluster, local_query, open_days_of, wait_for
from adflow.jobs.clicks.click import MINUTE_ONLY
from adflow.jobs.clicks.rules.conditions import count_items
from adflow.jobs.clicks.rules.file import (
    mapped_fields,
    parse_rules,
    read_rules,
    require_mapped,
    starting_rules,
    stored_lists,
    warnings_about,
)
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.rules.rulebook import apply_messages, read_book
from adflow.jobs.clicks.rules.versions import version_in_force, version_key
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import RULE_REQUESTS, RULES_IN_FORCE

# The largest lists take a round for each of about 150 parts.
_WAIT_S = 120
# An answer waits this long for the open days to be judged, and then this long for the counts to follow.
_JUDGE_S, _COUNT_S = 10, 2

Text = Annotated[str, about("The rules file.")]
Lists = Annotated[
    dict[str, str] | None,
    about(
        "The text of each list that the file names. One that is left out is taken from the rules in force."
    ),
]

RULES_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)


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
    cluster: LiveCluster, *, text: Text, lists: Lists = None, reason: Reason, id_: CommandId = None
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


async def _store(cluster: LiveCluster, file: RuleFile, id_: str, reason: str) -> dict[str, Any]:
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
        await asyncio.sleep(POLL_S)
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


@local_query
def packed_rules_part(view: View) -> tuple[int, str] | None:
    """The version in force and its packed file, or None if it was replaced while it was read."""
    number = version_in_force(view)
    packed = "".join(text for _, text in view.rows(RULES_IN_FORCE).scan(version_key(number)))
    return (number, packed) if version_in_force(view) == number else None


@local_query
def rule_request_part(view: View, id_: str) -> dict[str, Any]:
    """On shard 0: the request with this id, and the newest version unless a request waits to replace it."""
    book = read_book(view)
    return {"request": view.rows(RULE_REQUESTS).get(id_), "newest": None if book["queue"] else book["newest"]}


@local_query
def minute_days_part(view: View) -> list[str]:
    """The open days that hold clicks of which only the minute is known."""
    return [day for day in open_days_of(view) if MINUTE_ONLY in Clicks(view.shard, day).columns]


@rules_command.command()
def init() -> None:
    """Print a commented file to start from."""
    click.echo(starting_rules(), nl=False)


@rules_command.command()
@connect
@click.argument("file", type=RULES_FILE)
@click.option("--reason", metavar="TEXT", required=True, help="Why. It is kept with the version.")
@json_option
def apply(client: Client, file: str, reason: str, as_json: bool) -> None:
    """Put FILE and its lists in force, and judge the open days again."""
    answer = post_rules(client, "/api/rules", file, reason=reason)
    if as_json:
        print_json(answer)
    else:
        for line in answer["summary"]:
            show(line)


def post_rules(client: Client, path: str, file: str, **more: object) -> Answer:
    """The file is checked here first, so that a refusal names it. Warnings go to standard error."""
    checked, lists = read_rules(file)
    answer = client.post(path, {"text": checked.text, "lists": lists, **more})
    for warning in answer["warnings"]:
        warn(warning)
    return answer
