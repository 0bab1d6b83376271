"""`adflow check`: try the settings before a worker does."""

import asyncio
import logging
from dataclasses import asdict

import click

from adflow.admin.checks.run import run_checks
from adflow.cli.listing import json_flag
from adflow.cli.render import print_json, print_table
from adflow.errors import UserError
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
