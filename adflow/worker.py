"""The Faust app that `faust -A adflow` finds: the jobs on the runtime, with the outputs and HTTP views."""

import sys

from faust.cli.base import cli

from adflow import web
from adflow.cli.table import table
from adflow.errors import UserError
from adflow.jobs.registry import build_topology
from adflow.resources.watch import watchers
from adflow.runtime.faust_app import App
from adflow.runtime.node import Node
from adflow.settings import load_settings
from adflow.sinks.outlets import sink_companions


def _serve(app: App) -> None:
    web.install(app.web.web_app, app.node, app.conf.web_bind)  # type: ignore[attr-defined]


def _build() -> App:
    node = Node(build_topology(load_settings()))
    node.companions += watchers(node.settings)
    node.companions += sink_companions(node.settings)
    return App(node, on_worker_start=_serve)


cli.add_command(table)

try:
    app = _build()
except UserError as error:
    sys.exit(f"Error: {error}")
