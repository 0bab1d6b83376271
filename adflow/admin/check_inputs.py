"""The checks of the settings, of the files that jobs read, and of a sample of some input."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from adflow.admin.findings import Finding
from adflow.engine.topology import Topology, build_topology
from adflow.errors import UnavailableError
from adflow.formats.adviser import advice, offer_further
from adflow.formats.decoder import decoder_for
from adflow.formats.files import FileChunk
from adflow.formats.further import further_fields
from adflow.formats.mapping import option
from adflow.formats.objects import dump_json
from adflow.formats.records import Layout
from adflow.formats.rejects import mostly_rejected, quote
from adflow.formats.schema import Chunk, Field, Schema, rows_of
from adflow.registry import declared
from adflow.runtime.decoding import framed_values
from adflow.settings import Settings, unknown_variables


def checked_topology(settings: Settings) -> Topology:
    """Raises at once the UserError that a worker would raise only once it has reached Kafka."""
    topology = build_topology(settings)
    for source in topology.sources:
        Layout(source.schema, settings)
    return topology


async def check_variables() -> AsyncIterator[Finding]:
    """A near miss of a setting's name has been refused by now."""
    for variable in unknown_variables():
        yield Finding("warning", "settings", f"{variable} is no setting, and is ignored")


async def check_resources(settings: Settings) -> AsyncIterator[Finding]:
    """The files that a job reads, as each job checks them in its own module `check`."""
    for job, check in declared("check", "check").items():
        if job in settings.jobs:
            async for finding in check(settings):
                yield finding


async def judge_records(
    subject: str, schema: Schema, by_partition: Mapping[int, Sequence[Any]], settings: Settings
) -> Finding:
    """Decode Kafka records as a worker would, and judge the result."""
    # A worker decodes only the fields that it reads, but a suggested mapping needs the others.
    decoder, chunks = decoder_for(schema, settings, all_fields=True), []
    for partition, records in by_partition.items():
        values = framed_values(records)
        try:
            await decoder.prepare(values)
        except UnavailableError as error:
            return Finding("failure", subject, str(error))
        offsets, timestamps = [record.offset for record in records], [record.timestamp for record in records]
        chunks.append(
            decoder.decode(subject, partition, offsets, values, int(time.time() * 1000), timestamps)
        )
    return judge_sample(subject, schema, chunks, settings, decoder.layout.warnings())


def judge_sample(
    subject: str, schema: Schema, chunks: Sequence[Chunk], settings: Settings, warnings: Sequence[str] = ()
) -> Finding:
    """Where the records do not fit, the finding lists their fields and a mapping to start from."""
    read, skipped = sum(len(chunk.values) for chunk in chunks), sum(chunk.skipped for chunk in chunks)
    if not read:
        return Finding("ok", subject, "no records yet")
    rejects = [
        (_readable(chunk, at), reason, detail) for chunk in chunks for at, reason, detail in chunk.rejects
    ]
    if rejects and (text := mostly_rejected(schema, "THE SAMPLE", read - skipped, len(rejects), rejects[0])):
        return Finding("failure", subject, f"{text} {_advice(schema, chunks)}".strip())
    problems = list(warnings)
    if rejects:
        value, _, detail = rejects[0]
        example = quote((value or b"").decode(errors="replace"), 120)
        problems.append(
            f"{len(rejects)} of {read} sampled records would be rejected, such as {example} ({detail})"
        )
    if skipped == read:
        problems.append(f"{schema.variable('where')} skips all {read} sampled records")
    if problems:
        fields = f". {_advice(schema, chunks)}" if warnings or skipped == read else ""
        return Finding("warning", subject, "; ".join(problems) + fields)
    # Only a person can tell that the user and the ad are swapped, so show how a record is read.
    row = next(rows_of(schema, chunk.frame.tail(1))[0] for chunk in chunks if chunk.accepted)
    further = row[-1] if len(row) > len(schema.fields) else {}
    cells = [*zip(schema.fields, row, strict=False)]
    cells += [(field, further[field.name]) for field in further_fields(schema, further)]
    example = " ".join(
        f"{field.name}={_show(field, cell, settings)}" for field, cell in cells if cell or cell == 0
    )
    if schema.further:
        offered = offer_further(schema, _records(chunks), option(schema, settings, "unwrap"))
        if unread := ",".join(f"{name}={path}" for name, path in offered.items() if name not in further):
            example += f". These are read only if {schema.variable('fields')} names them: {unread}"
    usable = f"{skipped} of {read} sampled records are skipped, and the rest" if skipped else ""
    return Finding("ok", subject, f"{usable or f'all {read} sampled records'} can be used, such as {example}")


def _advice(schema: Schema, chunks: Sequence[Chunk]) -> str:
    """The suggested mapping on one line, since a finding is a row of a table."""
    text = advice(schema, _records(chunks), is_file=False)
    return text.replace(":\n  ", ": ").replace("\n  ", ", ").replace("\n", ". ")


def _readable(chunk: Chunk, at: int) -> bytes | None:
    """A record of Avro or Protobuf as JSON, and any other as it was written."""
    record = chunk.records[at]
    return dump_json(record) if isinstance(record, dict) else chunk.values[at]


def _records(chunks: Sequence[Chunk]) -> list[Any]:
    samples = (chunk.sample() if isinstance(chunk, FileChunk) else chunk.records for chunk in chunks)
    return [record for sample in samples for record in sample]


def _show(field: Field, cell: Any, settings: Settings) -> str:
    if field.kind == "time":
        return datetime.fromtimestamp(cell // 1000, settings.zone).isoformat()
    return str(cell)[:40]
