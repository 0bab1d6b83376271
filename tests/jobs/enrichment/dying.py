"""`faust` that is quick to load files, and is killed after the first pages that it ever sends."""

import os
import signal
from pathlib import Path

from faust.cli.faust import cli

from adflow.jobs.enrichment import watch
from adflow.jobs.enrichment.watch import Upload

_send = Upload._send


async def send(self, channel, items):
    await _send(self, channel, items)
    if channel.kind == "pages" and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    Upload._send = send
    watch._SETTLE_S, watch._HOLD_BACK_S = 1, 0
    cli()
