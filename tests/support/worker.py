"""A real `faust -A adflow worker` process."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from tests.support.forks import Fork, is_launcher
from tests.support.waiting import TIMEOUT_S, until


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Http:
    """A worker's web server."""

    def __init__(self, port, env=None):
        self.host, self.port = "127.0.0.1", port
        self.env = env or {}

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def is_ready(self):
        try:
            return self.request("GET", "/readyz").status == 200
        except (OSError, http.client.HTTPException):
            return False

    def request(self, method, path, body=None, headers=None):
        """One HTTP exchange, whatever its status. A body that is not bytes is sent as JSON."""
        token = self.env.get("ADFLOW_API_TOKEN")
        defaults = {"Authorization": f"Bearer {token}"} if token else {}
        if body is not None and not isinstance(body, bytes):
            body, defaults["Content-Type"] = json.dumps(body).encode(), "application/json"
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT_S)) as link:
            link.request(method, quote(path, safe="/%?&=:+,"), body, defaults | (headers or {}))
            response = link.getresponse()
            return Response(response.status, response.headers, response.read())

    def get(self, path, **query):
        """The JSON of a 200 answer. Any other status fails an assert, so `until` asks again."""
        return self._json("GET", f"{path}?{urlencode(query)}" if query else path)

    def post(self, path, body=None):
        return self._json("POST", path, {} if body is None else body)

    def _json(self, method, path, body=None):
        response = self.request(method, path, body)
        assert 200 <= response.status < 300, f"{method} {path}: {response.status} {response.body[:500]!r}"
        return response.json()


class Worker(Http):
    """Made by `App.worker`. It can be started again, on the same port and data folder."""

    def __init__(self, faust, folder, name, port, env, arguments=()):
        super().__init__(port, env)
        self.datadir = folder / name
        self.log_file = folder / f"{name}.log"
        self.process = None
        self._command = [*faust, "--datadir", self.datadir, "worker", "--web-port", str(port), *arguments]

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def start(self, wait=True):
        assert not self.running
        command, folder = self._command, self.datadir.parent
        with self.log_file.open("ab") as log, Path(os.devnull).open("rb") as nothing:
            if is_launcher(command[0]):
                self.process = Fork(command, folder, self.env, [nothing.fileno(), log.fileno(), log.fileno()])
            else:
                streams = {"stdin": nothing, "stdout": log, "stderr": log}
                self.process = subprocess.Popen(
                    command, cwd=folder, env=self.env, start_new_session=True, **streams
                )
        return self.wait_ready() if wait else self

    def wait_ready(self, timeout_s=TIMEOUT_S):
        with contextlib.suppress(AssertionError):
            until(lambda: not self.running or self.is_ready(), timeout_s)
            if self.running:
                return self
        raise RuntimeError(f"the worker is not ready (exit code {self.process.poll()}):\n{self.log[-6000:]}")

    def signal(self, number):
        """Signal the worker and any process that it started."""
        if self.running:
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                os.killpg(self.pid, number)

    def wait(self, timeout_s=TIMEOUT_S):
        """Wait for it to exit, and give its exit code."""
        return self.process.wait(timeout_s)

    def stop(self, timeout_s=60):
        """SIGTERM, then give its exit code."""
        self.process.terminate()
        return self.wait(timeout_s)

    def kill(self):
        if self.running:
            self.signal(signal.SIGKILL)
            self.wait()
