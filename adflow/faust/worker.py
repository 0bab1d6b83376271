"""The process that `faust -A adflow worker` runs: it checks what the command line asks for, then starts."""

import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import Any

import faust
from mode.utils.logging import level_number

from adflow import logs
from adflow.errors import UserError
from adflow.faust import patches


class FaustWorker(patches.WorkerWithOwnLogging):
    app: Any
    # Faust logs each start and stop, which would show by default under adflow's logger.
    logger = faust.Worker.logger

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spinner = None
        conf = self.app.conf
        try:
            # Faust learns of --datadir only after it has configured an app that it found through -A.
            conf.datadir = Path(os.environ.get("F_DATADIR") or conf.datadir).absolute()
            self.app.worker.claim_folder(conf.datadir)
            if conf.web_enabled:
                self.app.on_worker_start(self.app)
                _check_port(conf.web_bind, conf.web_port)
        except UserError as error:
            sys.exit(f"Error: {error}")
        # Faust gives the other workers this host's name even where it listens on only one address.
        if conf.web_host == socket.gethostname() and not _is_any_address(conf.web_bind):
            host = f"[{conf.web_bind}]" if ":" in conf.web_bind else conf.web_bind
            conf.canonical_url = f"http://{host}:{conf.web_port}"

    def set_up_logging(self) -> None:
        file = self.logfile if isinstance(self.logfile, str) else None
        logs.configure(self.app.worker.settings, level_number(self.loglevel or "warn"), file)


def _is_any_address(bind: str) -> bool:
    try:
        return ipaddress.ip_address(bind).is_unspecified
    except ValueError:
        return False


def _check_port(bind: str, port: int) -> None:
    """Refuse a port that is taken. Faust would report that from its web thread, in tracebacks."""
    try:
        socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise UserError(f"cannot listen on {bind}:{port} ({cause}); choose another with --web-port") from None
