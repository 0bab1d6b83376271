"""The enrichment job's part of `adflow check`: a sample of the newest resource file."""

import time
from collections.abc import AsyncIterator
from itertools import islice

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.sample import judge_sample
from adflow.formats.files import read_file
from adflow.jobs.enrichment.layouts import resource_schema
from adflow.jobs.enrichment.resources.folder import list_files
from adflow.settings import Settings


async def check(settings: Settings) -> AsyncIterator[Finding]:
    if not settings.resource_dir:
        return
    files = list_files(settings.resource_dir)
    if not files:
        yield Finding("ok", "resource files", f"none in {settings.resource_dir} yet")
        return
    schema, now_ms = resource_schema(settings), int(time.time() * 1000)
    chunks = read_file(files[-1], schema, settings, encoding=settings.resource_encoding, now_ms=now_ms)
    yield judge_sample(f"file {files[-1].name}", schema, list(islice(chunks, 2)), settings)
