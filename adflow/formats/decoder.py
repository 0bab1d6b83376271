"""The seam between a topic's bytes and a job's rows. Every reader of an input topic goes through it."""

from collections.abc import Sequence
from typing import Protocol

from adflow.formats.frames import FrameLayout
from adflow.formats.records import Layout
from adflow.formats.schema import Chunk, Schema
from adflow.settings import Settings


class Decoder(Protocol):
    """Turns the values of one topic into rows. Call `prepare`, and then `decode` with the same values."""

    layout: Layout

    async def prepare(self, values: Sequence[bytes | None]) -> None:
        """Fetch the schemas that these values need. Raises UnavailableError while the registry is down."""

    def decode(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Give a row, a reject or a skip for each record. This never raises and does no I/O."""


class TextDecoder:
    """Reads delimited text, log lines and JSON, none of which needs a schema to be fetched."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.decode = layout.parse

    async def prepare(self, values: Sequence[bytes | None]) -> None:
        return


def decoder_for(schema: Schema, settings: Settings, *, in_frames: bool = False) -> Decoder:
    """The decoder that the settings ask for. Raises UserError on a bad setting."""
    layout = (FrameLayout if in_frames else Layout)(schema, settings)
    if settings.schema_registry is None:
        return TextDecoder(layout)
    # Imported here because Avro and Protobuf take time to load, and most topics need neither.
    from adflow.formats.registry import RegistryDecoder

    return RegistryDecoder(layout, settings)
