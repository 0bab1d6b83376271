"""A server as a child process: started from a folder, logged to a file, stopped by its process id."""

import os
import shutil
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from adflow.errors import UserError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 30


class MissingProgramError(UserError):
    """A program is not installed. The message says how to get it."""


def find_program(*names: str) -> str | None:
    """The first of these that is installed. Debian keeps servers in sbin, which only root has on PATH."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def is_free(port: int, host: str = HOST) -> bool:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


class Server(ABC):
    """Keeps its data and `server.log` in `folder`, so a later start finds what an earlier one left."""

    name: str

    def __init__(self, folder: Path, port: int) -> None:
        self.folder = folder.absolute()
        self.port = port
        self.log_file = self.folder / "server.log"
        self._process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> Sequence[str]:
        """Make the folder fit to start from, and return the command that stays in the foreground."""

    @abstractmethod
    def _answers(self) -> bool:
        """Whether a client is served now. May raise OSError for no."""

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was never started"
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def launch(self) -> None:
        """Start without waiting, so that several servers can come up side by side."""
        if self.running:
            return
        if not is_free(self.port):
            raise UserError(f"{self.name} cannot start: port {self.port} is in use")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._process = self._spawn(self._prepare())

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.running and time.monotonic() < deadline:
            try:
                if self._answers():
                    return
            except OSError:
                pass
            time.sleep(0.1)
        self.kill()
        raise UserError(f"{self.name} did not start; its log is {self.log_file}")

    def start(self) -> Self:
        self.launch()
        self.wait_ready()
        return self

    def send_signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def stop(self) -> None:
        """Ask it to end, and kill it if it takes too long."""
        if self._process:
            self.send_signal(signal.SIGTERM)
            self.send_signal(signal.SIGCONT)
            try:
                self._process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        # In a session of its own, Ctrl-C reaches only us, and we choose the order in which servers stop.
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _set_up(self, command: Sequence[str]) -> None:
        """Run a one-off command, such as the one that formats the folder."""
        with self._spawn(command) as process:
            if process.wait():
                raise UserError(f"{self.name} could not set up its folder; its log is {self.log_file}")
