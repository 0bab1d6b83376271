"""The HTTP views on a worker's port: the API, the dashboard, the probes and the metrics."""

from adflow.web.server import install

__all__ = ["install"]
