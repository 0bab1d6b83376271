"""`adflow verify`: compare the outputs with the tables, and the tables with the click topic."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

import click

from adflow.admin import verify as admin
from adflow.cli.client import Client, connect
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, print_table, show, warn
from adflow.errors import UserError
from adflow.outputs.findings import Check
from adflow.outputs.registry import OUTPUTS, sink_specs
from adflow.runtime.kafka.topics import SPARE, topic_name


@click.command()
@connect
@click.option("--no-recount", is_flag=True, help="Only compare the outputs, and do not read the click topic.")
@json_flag
def verify(client: Client, no_recount: bool, as_json: bool) -> None:
    """Check Redis, MySQL and the tables; exit 1 on any difference. Needs the workers' settings."""
    require_workers_outputs(client)
    checks = asyncio.run(admin.verify(client.settings, warn, with_recount=not no_recount))
    damaged = [check.name for check in checks[: len(OUTPUTS)] if check.different]
    report(checks, as_json, f"`adflow resync` repairs {' and '.join(damaged)}." if damaged else "")


def require_workers_outputs(client: Client) -> None:
    """Refuse if the workers write an output that this command's settings lack, as it would go unchecked."""
    workers = []
    with suppress(UserError):  # No worker needs to be running.
        workers = client.get("/api/status")["status"]["workers"]
    shuffle = topic_name(client.settings, "shuffle")
    ours = [worker for worker in workers if {shuffle, shuffle + SPARE} & set(worker.get("lag", ()))]
    written = {name for worker in ours for name in worker["notes"].get("sinks", ())}
    if unset := sorted(written - {spec.name for spec in sink_specs(client.settings)}):
        switches = {sink: setting for output in OUTPUTS for sink, setting in output.switches.items()}
        variables = " and ".join(f"ADFLOW_{switches.get(name, name).upper()}" for name in unset)
        raise UserError(
            f"the workers have {variables} set, and this command has not; "
            "give it their settings (`adflow up` and `adflow demo` name a file that holds them)"
        )


def report(checks: list[Check], as_json: bool, advice: str = "") -> None:
    passed = all(check.passed for check in checks)
    listed = [{"check": check.name, **each._asdict()} for check in checks for each in check.differences]
    if as_json:
        fields = ("name", "passed", "compared", "different", "problem", "notes")
        summary = [{name: getattr(check, name) for name in fields} for check in checks]
        print_json({"passed": passed, "checks": summary, "differences": listed})
    else:
        if listed:
            print_table(
                row | {name: _words(row[name]) for name in ("row", "expected", "found")} for row in listed
            )
            show()
        for check in checks:
            show(f"{check.name}: {_verdict(check)}", bold=not check.passed)
            for note in check.notes:
                show(f"  {note}")
        show("Passed." if passed else f"Failed. {advice}".strip(), bold=True)
    if not passed:
        sys.exit(1)


def _verdict(check: Check) -> str:
    if check.compared is None:
        return f"not checked: {check.problem}" if check.problem else "off"
    verdict = f"{check.compared:,} compared, {check.different:,} different"
    if check.different > len(check.differences):
        verdict += f" (the first {len(check.differences)} are listed)"
    return f"{verdict}; {check.problem}" if check.problem else verdict


def _words(values: dict[str, Any] | None) -> str:
    return "nothing" if values is None else " ".join(f"{name}={value}" for name, value in values.items())
