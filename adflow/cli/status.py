"""`adflow status` and `adflow rejects`: how the workers are, and the records that they could not use."""

import asyncio
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    filter_option,
    form_options,
    json_flag,
    local_time,
    print_footer,
    print_listing,
    print_rows,
)
from adflow.cli.render import Row, print_json, print_table, show, warn
from adflow.errors import UnavailableError
from adflow.registry import JOBS, OWN_INPUTS

_COLUMNS = ("worker", "phase", "partitions", "lag", "to_restore", "caught_up", "state_MiB", "restarts")

_REPLAY_WAIT_S = 120
_POLL_S = 0.2

_job = click.option(
    "--job",
    type=click.Choice([*JOBS, *OWN_INPUTS]),
    multiple=True,
    help="Only those of this job or input. May be repeated.",
)


@click.command()
@connect
@form_options
def status(client: Client, form: Form) -> None:
    """Show each worker's lag, recovery and outputs."""
    answer = client.get("/api/status")
    if form == "json":
        print_json(answer)
        return
    state = answer["status"]
    workers = [worker | {"url": worker["url"] or client.url} for worker in state["workers"]]
    print_rows(form, [_summary(worker, answer["timezone"]) for worker in workers], _COLUMNS)
    if form == "csv":
        return
    lag = [
        {"worker": worker["url"], "topic": topic, "lag": offsets}
        for worker in workers
        for topic, offsets in worker.get("lag", {}).items()
        if offsets
    ]
    outputs = [row for worker in workers for row in _outputs(worker)]
    if lag:
        show()
        print_table(lag)
    if outputs:
        show()
        print_table(outputs, ["worker", "output", "state", "behind", "delay_s", "error"])
    show()
    for line in dict.fromkeys([*state["problems"], *(line for w in workers for line in _notices(w))]):
        show(line)
    for job, lost in (state["lost"] or {}).items():
        show(f"Kafka deleted {lost:,} records of the {job} job before they were read.")
    show("Ready." if state["ready"] else "Not ready.", bold=True)


def _summary(worker: Row, timezone: str) -> Row:
    reachable = "shards" in worker
    return {
        **worker,
        "worker": worker["url"],
        "partitions": ",".join(map(str, worker.get("shards", []))),
        "lag": sum(worker["lag"].values()) if reachable else None,
        "caught_up": local_time(worker.get("caught_up_ms"), timezone),
        "state_MiB": round(worker["state_bytes"] / (1 << 20), 1) if reachable else None,
    }


def _outputs(worker: Row) -> Iterator[Row]:
    for name, note in worker.get("notes", {}).get("sinks", {}).items():
        yield {"worker": worker["url"], "output": name, **note}


def _notices(worker: Row) -> Iterator[str]:
    yield from (f"The {job} job is paused: {cause}" for job, cause in worker.get("paused", {}).items())
    if copies := worker.get("copies"):
        behind = f"{sum(copies.values()):,} records behind"
        yield f"{worker['url']} keeps copies of partition(s) {', '.join(copies)}, {behind}."
    yield from worker.get("warnings", {}).values()
    if problem := worker.get("notes", {}).get("ads", {}).get("problem"):
        yield problem
    yield from worker.get("notes", {}).get("resources", {}).get("problems", [])


@click.group(invoke_without_command=True)
@connect
@_job
@click.option("--limit", metavar="N", type=click.IntRange(1, 100), help="[default: 20 in a table, else 100]")
@form_options
def rejects(client: Client, form: Form, job: tuple[str, ...], limit: int | None) -> None:
    """Show the newest rejects, and how many each reason has."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        if any(context.params.values()):
            raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")
        return
    answer = client.get("/api/rejects", job=job, limit=limit or (20 if form == "table" else None))
    if form == "table":
        for reject in answer["rejects"]:
            value = (reject["value"] or "")[:120] + "…" * (len(reject["value"] or "") > 120)
            example = f"{'base64 ' * reject.get('base64', False)}{value}"
            origin = [reject["topic"], reject["partition"], reject["offset"]]
            reject["origin"] = ":".join(str(part) for part in origin if part is not None)
            reject["detail"] = "(since replayed) " * reject["replayed"] + reject["detail"]
            reject["detail"] += f" ← {example}" if value else ""
        columns = ["time", "origin", "reason", "detail"]
    else:
        columns = ["time", "job", "reason", "detail", "topic", "partition", "offset", "value"]
        columns += ["base64", "truncated", "replayed"]
    print_listing(form, [answer], "rejects", columns, empty="Nothing was rejected.")
    if form == "table" and answer["reasons"]:
        show()
        print_table(answer["reasons"], title="Over all time")
    for row in answer["intake"] if form == "table" else ():
        if row["skipped"]:
            show(f"{row['job'].capitalize()}: skipped {row['skipped']:,} records that failed the condition.")
    print_footer(form, answer)


@rejects.command()
@connect
@_job
@filter_option("--reason", "Only those with this reason, such as bad_time.")
@json_flag
def replay(client: Client, job: tuple[str, ...], reason: tuple[str, ...], as_json: bool) -> None:
    """Take rejects in again, each at most once.

    First correct the setting and restart the workers. It reads the rejects topic, so it needs ADFLOW_KAFKA
    and ADFLOW_APP_ID too. A record that is still unusable stays the reject that it was.
    """
    # The Kafka client is slow to import, and the listing above does without it.
    from adflow.admin.replay import replay_rejects

    before = _replayed(client)
    sent = asyncio.run(replay_rejects(client.settings, job, reason))
    _wait_until_done(client, sent.ends, sent.stages)
    taken = _replayed(client) - before
    result = {"found": sent.found, "taken_in": taken, "unchanged": sent.sent - taken, "skipped": sent.skipped}
    if as_json:
        print_json({"replay": result})
        return
    show(f"Rejects found: {sent.found:,}. Taken in: {taken:,}.")
    if result["unchanged"]:
        show(
            f"Still unusable, a forgotten user's, or taken in by an earlier replay: {result['unchanged']:,}."
        )
    for cause, count in sent.skipped.items():
        warn(f"Skipped {count:,}: {cause}.")


def _replayed(client: Client) -> int:
    return sum(row["replayed"] for row in client.get("/api/rejects", limit=1)["intake"])


def _wait_until_done(client: Client, ends: Mapping[int, int], stages: Collection[str]) -> None:
    """Wait until the shards have read the shuffle topic up to these ends, and the queues are empty."""
    before: list[Any] = []
    deadline = time.monotonic() + _REPLAY_WAIT_S
    while ends:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"the rejects are queued for the app {client.settings.app_id}, but the workers behind "
                f"{client.url} have not taken them in; `adflow status` says if their job is paused, "
                "and `adflow rejects` will show when they have"
            )
        time.sleep(_POLL_S)
        try:
            rows = client.get("/api/tables/positions", prefix="shuffle")["rows"]
            queued = [client.get("/api/tables/queued_replays", prefix=s, limit=1)["rows"] for s in stages]
        except UnavailableError:
            continue  # The messages outlast a rebalance, so the wait does too.
        read = {row["shard"]: row["value"][str(row["shard"])] for row in rows}
        unread = {shard: read.get(shard) for shard, end in ends.items() if read.get(shard, 0) < end}
        if not (unread or any(queued)):
            return
        if [unread, queued] != before:
            before, deadline = [unread, queued], time.monotonic() + _REPLAY_WAIT_S
