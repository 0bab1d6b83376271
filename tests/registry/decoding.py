"""Shorthand for the tests of the registry's decoder."""

from adflow.formats.decoder import decoder_for
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings

# 2020-08-15 09:00:00.123 UTC
TIME_MS = 1_597_482_000_123


def decoder(url, **settings):
    return decoder_for(CLICK, Settings(schema_registry=url, **settings))


async def read(decoder, values):
    await decoder.prepare(values)
    chunk = decoder.decode("topic", 0, range(len(values)), values, TIME_MS)
    assert len(chunk.values) == len(chunk.rows) + len(chunk.rejects) + chunk.skipped
    return chunk


def rejects(chunk):
    return [reason for _, reason, _ in chunk.rejects]


def record(name, /, **types):
    """An Avro schema."""
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in types.items()]}


def costs(chunk):
    assert not chunk.rejects
    return [row[-1]["cost"] for row in chunk.rows]
