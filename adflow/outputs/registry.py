"""The outputs. A new one is a folder with a subclass of `Output`, and a line here."""

from functools import partial

from adflow.outputs.compare import take_over
from adflow.outputs.mysql.output import MySQLOutput
from adflow.outputs.output import Output
from adflow.outputs.redis.output import RedisOutput
from adflow.outputs.runner import SinkService
from adflow.outputs.sink import SinkSpec
from adflow.runtime.context import Service
from adflow.settings import Settings

OUTPUTS: tuple[type[Output], ...] = (
    RedisOutput,
    MySQLOutput,
)


def sink_specs(settings: Settings) -> list[SinkSpec]:
    """The sinks of every output that the settings switch on."""
    return [spec for output in OUTPUTS if output.is_on(settings) for spec in output.sinks(settings)]


def sink_services(settings: Settings) -> list[Service]:
    outputs = [output for output in OUTPUTS if output.is_on(settings)]
    return [SinkService(spec, partial(take_over, kind)) for kind in outputs for spec in kind.sinks(settings)]
