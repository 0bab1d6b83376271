"""`adflow status`: each worker's phase, lag and outputs."""

from collections.abc import Iterator

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, form_options, print_rows
from adflow.cli.render import Row, print_json, print_table, show
from adflow.cli.rows import local_time

_COLUMNS = ("worker", "phase", "partitions", "lag", "to_restore", "caught_up", "state_MiB", "restarts")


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
