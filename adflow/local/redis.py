"""The machine's redis-server."""

import socket
from collections.abc import Sequence
from pathlib import Path

from adflow.supervisor.process import HOST, MissingProgramError, Server, find_program


class Redis(Server):
    """`options` are further arguments of redis-server."""

    name = "Redis"

    def __init__(self, folder: Path, port: int, *, options: Sequence[str] = ()) -> None:
        super().__init__(folder, port)
        program = find_program("redis-server", "valkey-server")
        if not program:
            raise MissingProgramError(
                "Redis is not installed: apt install redis-server, or brew install redis"
            )
        self._command = [program, "--bind", HOST, "--port", str(port), "--appendonly", "yes", "--save", ""]
        self.options = options

    @property
    def url(self) -> str:
        """The value for ADFLOW_REDIS_URL."""
        return f"redis://{HOST}:{self.port}/0"

    def _prepare(self) -> Sequence[str]:
        return [*self._command, *self.options]

    def _answers(self) -> bool:
        with socket.create_connection((HOST, self.port), timeout=2) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
