"""Real-time ad-click analytics on Faust.

The one public name is `adflow.app`, the Faust app that `faust -A adflow` runs. Every module is private.
"""

from typing import Any

__all__ = ["app"]


def __getattr__(name: str) -> Any:
    # Built on first use, so that `adflow report` needs neither Faust nor a worker's settings.
    if name == "app":
        from adflow.worker import app

        return app
    raise AttributeError(f"module 'adflow' has no attribute {name!r}")
