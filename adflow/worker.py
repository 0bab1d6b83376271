"""The Faust app that `faust -A adflow` finds: the jobs on the runtime, with the outputs and HTTP views."""

import sys

from adflow import web
from adflow.errors import UserError
from adflow.jobs.registry import build_topology
from adflow.resources.watch import watchers
from adflow.runtime.faust_app import App
from adflow.runtime.node import Node
from adflow.settings import load_settings


def _serve(app: App) -> None:
    web.install(app.web.web_app, app.node, app.conf.web_bind)  # type: ignore[attr-defined]


def _build() -> App:
    node = Node(build_topology(load_settings()))
    node.companions += watchers(node.settings)
    return App(node, on_worker_start=_serve)


try:
    app = _build()
except UserError as error:
    sys.exit(f"Error: {error}")
