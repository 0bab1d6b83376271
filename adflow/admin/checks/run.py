"""Runs the checks side by side."""

import asyncio
from collections.abc import AsyncIterator

from aiokafka.errors import KafkaError

from adflow.admin.app import open_app
from adflow.admin.checks.finding import Finding
from adflow.admin.checks.kafka import check_kafka
from adflow.admin.checks.local import check_resources, check_variables, checked_topology
from adflow.errors import UserError
from adflow.outputs.compare import find_conflict
from adflow.outputs.output import Output
from adflow.outputs.ownership import refusal
from adflow.outputs.registry import OUTPUTS
from adflow.runtime.failures import explain, root_cause
from adflow.settings import Settings


async def run_checks(settings: Settings) -> list[Finding]:
    """Raises UserError for settings with which no worker would start."""
    checks = {
        "settings": check_variables(),
        "Kafka": check_kafka(checked_topology(settings)),
        "resource files": check_resources(settings),
        **{kind.name: _check_output(kind, settings) for kind in OUTPUTS},
    }
    groups = await asyncio.gather(*map(_collect, checks, checks.values()))
    return [finding for group in groups for finding in group]


async def _check_output(kind: type[Output], settings: Settings) -> AsyncIterator[Finding]:
    if not kind.is_on(settings):
        yield Finding("ok", kind.name, f"off; {kind.variable()} switches it on")
        return
    async with kind.connect(settings) as output:
        async for finding in output.check():
            yield finding
        if not await output.offset_store.all():
            return
        subject = f"{kind.name} results"
        try:
            async with open_app(settings) as app:
                _, conflict = await find_conflict(app, output)
        except UserError as error:
            yield Finding("warning", subject, f"cannot tell whose they are: {error}")
        else:
            yield (
                Finding("failure", subject, refusal(conflict))
                if conflict
                else Finding("ok", subject, "this app's")
            )


async def _collect(subject: str, check: AsyncIterator[Finding]) -> list[Finding]:
    """An error ends only its own check, and is its last finding."""
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except (UserError, KafkaError, TimeoutError) as error:
        findings.append(Finding("failure", subject, explain(root_cause(error))))
    return findings
