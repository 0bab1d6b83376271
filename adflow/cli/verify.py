"""`adflow check` tries the settings, `verify` checks the results, and `resync` repairs the outputs."""

import asyncio
import logging
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

import click

from adflow.admin import verify as admin
from adflow.admin.check import run_checks
from adflow.admin.findings import Check
from adflow.cli.client import Client, connect
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, print_table, show, warn
from adflow.errors import UserError
from adflow.outputs.registry import OUTPUTS, sink_specs
from adflow.runtime.kafka.topics import SPARE, topic_name
from adflow.settings import load_settings


@click.command()
@json_flag
def check(as_json: bool) -> None:
    """Try every connection, right and topic, and a sample of the input.

    It changes no data, and may run beside workers. It exits with 1 if anything would stop a job or an output.
    """
    # The findings say what aiokafka would log.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    findings = asyncio.run(run_checks(load_settings()))
    if as_json:
        print_json({"checks": [asdict(finding) for finding in findings]})
    else:
        print_table({"result": f.level, "check": f.subject, "found": f.text} for f in findings)
    if failures := sum(finding.level == "failure" for finding in findings):
        raise UserError(f"{failures} of {len(findings)} checks failed")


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


@click.command()
@connect
@click.option("--yes", "-y", is_flag=True, help="Replace results that are not this app's without asking.")
@json_flag
def resync(client: Client, yes: bool, as_json: bool) -> None:
    """Have the workers fill Redis and MySQL again, and check the result. Needs their settings."""
    require_workers_outputs(client)
    confirm = warn if yes else _ask if sys.stdin.isatty() else admin.refuse
    # Under asyncio.run, Ctrl-C would leave the question waiting for its answer.
    with closing(asyncio.new_event_loop()) as loop:
        checks = loop.run_until_complete(admin.resync(client.settings, warn, confirm))
    report(checks, as_json)


def _ask(question: str) -> None:
    warn(question)
    if not click.confirm("Go on?", err=True):
        raise UserError("nothing was changed")
