"""Several Faust workers of one app on this machine."""

import http.client
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from adflow.errors import UserError
from adflow.supervisor.process import HOST, Server


class _Worker(Server):
    """One Faust worker. It logs to our standard error."""

    def __init__(
        self, folder: Path, port: int, arguments: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        super().__init__(folder, port)
        self.name = f"The worker on port {port}"
        self._arguments = arguments
        self._variables = variables

    @property
    def ended_from_outside(self) -> bool:
        return self._process is not None and self._process.poll() in (0, -signal.SIGTERM, -signal.SIGKILL)

    def _prepare(self) -> Sequence[str]:
        faust = [sys.executable, "-m", "faust", "-A", "adflow", "--quiet", "--datadir", str(self.folder)]
        return [*faust, "worker", "--web-port", str(self.port), *self._arguments]

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        return self._popen(command, env={**os.environ, **self._variables}, stdout=sys.__stderr__)

    def _answers(self) -> bool:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    def _failure(self, event: str) -> UserError:
        cause = "it was ended from outside" if self.ended_from_outside else "the cause is above"
        return UserError(f"{self.name} {event}; {cause}")


class Workers:
    """A worker on each of `ports`, with the data folders `folder`/worker-1 and so on.

    `arguments` follow `faust worker`, and `variables` win over our environment. Entering launches them all;
    leaving stops them side by side.
    """

    def __init__(
        self,
        folder: Path,
        ports: Sequence[int],
        arguments: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._workers = [
            _Worker(folder / f"worker-{n}", port, arguments, variables or {})
            for n, port in enumerate(ports, 1)
        ]

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            for worker in self._workers:
                worker.launch()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stopping:
            for worker in self._workers:
                worker.send_signal(signal.SIGTERM)
                stopping.callback(worker.wait_stopped)

    def wait_ready(self) -> None:
        for worker in self._workers:
            worker.wait_ready()

    def check(self) -> None:
        """Start again a worker that was ended from outside. Raise UserError for one that gave up by itself.

        A worker itself retries every failure that may pass, so one that exits with an error needs a person.
        """
        for worker in self._workers:
            if worker.ended_from_outside:
                worker.keep_running()
            else:
                worker.check()
