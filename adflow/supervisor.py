"""Runs servers and Faust workers as child processes, and starts them again when they stop."""

import ctypes
import http.client
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from adflow.errors import UserError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 30
_PR_SET_PDEATHSIG = 1
# The pause before a restart doubles up to the last of these, and goes back to the first after a steady run.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 30
_STEADY_S = 60

_log = logging.getLogger(__name__)


class MissingProgramError(UserError):
    """A program is not installed. The message says how to get it."""


def find_program(*names: str) -> str | None:
    """The first of these that is installed. Debian keeps servers in sbin, which only root has on PATH."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError):
        return False
    return True


def require_free(flag: str, ports: Iterable[int]) -> None:
    for port in ports:
        if not is_free(port):
            raise UserError(f"port {port} is in use or not allowed; free it, or choose another with {flag}")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make the folder. If that or the block raises OSError, raise a UserError that names the folder."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); choose another --datadir") from None


def _end_with_us() -> Callable[[], object] | None:
    """What a child runs so that Linux ends it if we are killed.

    Linux does so when the thread that started the child ends, so only the main thread asks for it.
    """
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


class Service(ABC):
    """One server or a cluster of them. `start` returns once it answers."""

    @abstractmethod
    def start(self) -> Self: ...

    @abstractmethod
    def stop(self) -> None: ...

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


class Server(Service):
    """Keeps its data and `server.log` in `folder`, so a later start finds what an earlier one left."""

    name: str

    def __init__(self, folder: Path, port: int) -> None:
        self.folder = folder.absolute()
        self.port = port
        self.log_file = self.folder / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._launched_at = 0.0
        self._pause_s = 0
        self._restart_at: float | None = None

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
        self._launched_at = time.monotonic()
        if not is_free(self.port):
            raise UserError(f"{self.name} cannot start: port {self.port} is in use")
        with writing_to(self.folder):
            self.folder.chmod(0o700)  # It will hold users' data.
            command = self._prepare()
        self._spawn(command)

    def wait_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.running and time.monotonic() < deadline:
            with suppress(OSError):
                if self._answers():
                    return
            time.sleep(0.1)
        error = self._failure("did not start")
        self.kill()
        raise error

    def start(self) -> Self:
        try:
            self.launch()
            self.wait_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def send_signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def stop(self) -> None:
        """Ask it to end, and kill it if it takes too long or we are interrupted."""
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)
        self.wait_stopped()

    def wait_stopped(self) -> None:
        try:
            with suppress(subprocess.TimeoutExpired):
                if self._process:
                    self._process.wait(_STOP_TIMEOUT_S)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def check(self) -> None:
        """Raise UserError if it has ended."""
        if not self.running:
            raise self._failure("has stopped")

    def keep_running(self) -> None:
        """Launch it again some time after it has stopped. It never waits, so call it often."""
        now = time.monotonic()
        if self.running:
            return
        if self._restart_at is None:
            doubled = 0 if now - self._launched_at > _STEADY_S else 2 * self._pause_s
            self._pause_s = min(doubled or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            self._restart_at = now + self._pause_s
            _log.warning("%s", self._failure(f"has stopped, and starts again in {self._pause_s} s"))
        elif now >= self._restart_at:
            self._restart_at = None
            try:
                self.launch()
            except UserError as error:
                _log.warning("%s", error)

    def _failure(self, event: str) -> UserError:
        return UserError(f"{self.name} {event}; its log is {self.log_file}")

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self.log_file.open("ab") as log:
            return self._popen(command, cwd=self.folder, stdout=log, stderr=log)

    def _popen(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        # In a session of its own, Ctrl-C reaches only us, and we choose the order in which servers stop.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_end_with_us(), **options
        )
        return self._process

    def _set_up(self, command: Sequence[str]) -> None:
        """Run a one-off command, such as the one that formats the folder."""
        if self._spawn(command).wait():
            raise self._failure("could not set up its folder")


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
