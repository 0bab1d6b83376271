"""The commands that need the workers' settings, to check, repair, move or clear an app's state."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from adflow.admin import verify as admin
from adflow.admin.check import run_checks
from adflow.admin.findings import Check
from adflow.admin.moving import commands
from adflow.admin.reset import Plan, plan_reset
from adflow.cli.client import Client, connect
from adflow.cli.listing import confirm, json_flag, run_asking, yes_flag
from adflow.cli.render import print_json, print_table, show, warn
from adflow.cli.table import is_in_use
from adflow.errors import UserError
from adflow.outputs.runner import OUTPUTS, sink_specs
from adflow.runtime.kafka.topics import SPARE, topic_name
from adflow.runtime.state_directory import SHARD_FOLDERS
from adflow.settings import MAX_PARTITIONS, Settings, load_settings

_NAMED = 12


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
    ask = warn if yes else _ask if sys.stdin.isatty() else admin.refuse
    checks = run_asking(admin.resync(client.settings, warn, ask))
    report(checks, as_json)


def _ask(question: str) -> None:
    warn(question)
    confirm("Go on?", yes=False)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write one consistent copy of every job's state to FILE. The workers may run."""
    show(asyncio.run(commands.back_up(load_settings(), file, warn)))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--start-from",
    metavar="TIME",
    help="Where to read a topic that is not the backup's: a time, earliest or latest.",
)
@yes_flag
def restore(file: Path, start_from: str | None, yes: bool) -> None:
    """Load the backup FILE into an empty app, in ADFLOW_PARTITIONS partitions."""
    settings, ask = load_settings(start_from=start_from), partial(confirm, "Restore it?", yes)
    show(run_asking(commands.restore(settings, file, warn, ask, bool(start_from))))


@click.command()
@click.argument("count", metavar="N", type=click.IntRange(1, MAX_PARTITIONS))
def repartition(count: int) -> None:
    """Change the app's number of partitions to N. Stop the workers first."""
    show(asyncio.run(commands.repartition(load_settings(), count, warn)))


@click.command()
@click.option(
    "--datadir",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A worker's data folder, or one that holds several. May be repeated.  [default: <app id>-data]",
)
@yes_flag
@json_flag
def reset(folders: tuple[Path, ...], yes: bool, as_json: bool) -> None:
    """Delete this app's own topics, offsets, state and results. Input topics stay."""
    settings = load_settings()
    stores = _find_stores(folders or [Path(f"{settings.app_id}-data")])
    plan = run_asking(_reset(settings, stores, yes))
    if as_json:
        print_json({"deleted": plan.to_delete, "notes": plan.notes})
    elif not plan.to_delete:
        show(f"Nothing of an app named {settings.app_id} was found.")
    else:
        show(f"The app {settings.app_id} is cleared. Its next worker reads from ADFLOW_START_FROM.")
        show("Delete any other data folder of its workers: they refuse to start on one.")


def _find_stores(folders: Sequence[Path]) -> list[Path]:
    patterns = (SHARD_FOLDERS, f"*/{SHARD_FOLDERS}")
    stores = sorted({path.resolve() for folder in folders for glob in patterns for path in folder.glob(glob)})
    return [path for path in stores if not is_in_use(path.parents[2])]


async def _reset(settings: Settings, stores: list[Path], yes: bool) -> Plan:
    async with plan_reset(settings, stores) as plan:
        if plan.to_delete:
            warn(f"This deletes for good, of the app {settings.app_id} on Kafka at {settings.kafka}:")
            for kind, names in plan.to_delete.items():
                more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
                warn(f"  {kind}: {', '.join(names[:_NAMED])}{more}")
            warn("Bans, rules, tokens and the audit go with them, unless you have run `adflow backup`.")
            warn(f"The input topics and {settings.enriched_topic} stay.")
        for note in plan.notes:
            warn(note)
        if plan.to_delete and not (yes or click.confirm("Delete them?", err=True)):
            raise UserError("nothing was deleted")
        await plan.carry_out()
        return plan
