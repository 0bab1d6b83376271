"""Runs the checks side by side."""

import asyncio
from collections.abc import AsyncIterator

from aiokafka.errors import KafkaError

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.kafka import check_kafka
from adflow.admin.checks.local import check_resources, check_variables, checked_topology
from adflow.errors import UserError
from adflow.outputs.mysql.check import check_mysql
from adflow.outputs.redis.check import check_redis
from adflow.runtime.failures import explain, root_cause
from adflow.settings import Settings


async def run_checks(settings: Settings) -> list[Finding]:
    """Raises UserError for settings with which no worker would start."""
    checks = {
        "settings": check_variables(),
        "Kafka": check_kafka(checked_topology(settings)),
        "resource files": check_resources(settings),
        "Redis": check_redis(settings),
        "MySQL": check_mysql(settings),
    }
    groups = await asyncio.gather(*map(_collect, checks, checks.values()))
    return [finding for group in groups for finding in group]


async def _collect(subject: str, check: AsyncIterator[Finding]) -> list[Finding]:
    """An error ends only its own check, and is its last finding."""
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except (UserError, KafkaError, TimeoutError) as error:
        findings.append(Finding("failure", subject, explain(root_cause(error))))
    return findings
