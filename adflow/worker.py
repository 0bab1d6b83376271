"""The Faust app that `faust -A adflow` finds: the jobs on the runtime, with the outputs and HTTP views."""

import os
import sys

from faust.cli.base import cli

from adflow.cli.table import table
from adflow.engine.topology import build_topology
from adflow.errors import UserError
from adflow.faust.app import App
from adflow.outputs.runner import sink_services
from adflow.registry import declared
from adflow.runtime.erase_rejects import erase_rejects
from adflow.runtime.worker import Worker
from adflow.settings import load_settings
from adflow.web.server import install


def _serve(app: App) -> None:
    install(app.web.web_app, app.worker, app.conf.web_bind)  # type: ignore[attr-defined]


def _build() -> App:
    # Workers share a host's cores by their number. More threads in each would only add CPU time.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    worker = Worker(build_topology(load_settings()))
    for services in declared("services", "SERVICES").values():
        worker.services += services(worker.settings)
    worker.services += [*sink_services(worker.settings), erase_rejects]
    return App(worker, on_worker_start=_serve)


cli.add_command(table)

try:
    app = _build()
except UserError as error:
    sys.exit(f"Error: {error}")
