"""`adflow up`, `demo` or `worker`, running as in a terminal."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.app import clean_environment
from tests.support.servers import free_port
from tests.support.waiting import TIMEOUT_S, until
from tests.support.worker import Http


class Command:
    """Takes ten ports from `port` on: Kafka's two, Redis's, MySQL's, and then the workers'."""

    def __init__(self, folder, name, *arguments, env=None, bin_folder=None, port=None):
        self.folder = folder
        self.port = port or free_port()
        self.datadir = folder / "数据 folder"
        offsets = {"web": 4} if name == "worker" else {"kafka": 0, "redis": 2, "mysql": 3, "web": 4}
        flags = [f"--{server}-port={self.port + offset}" for server, offset in offsets.items()]
        if "--datadir" not in arguments:
            flags += ["--datadir", self.datadir]
        program = (bin_folder or Path(sys.executable).parent) / "adflow"
        with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(
                [program, name, *flags, *arguments],
                cwd=folder,
                env=env or clean_environment(),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self.process.poll() is None:
            for process in [psutil.Process(self.process.pid), *self.children()]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        if failure:
            print(self.stdout, self.stderr, sep="\n")

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def exports(self):
        """The variables that the stack offers to another terminal, as a shell reads them."""
        script = ["/bin/sh", "-c", '. "$0" && /usr/bin/env', self.datadir / "env"]
        lines = subprocess.run(script, env={}, capture_output=True, text=True, check=True).stdout.splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith("ADFLOW_"))

    def web(self, number=0):
        return Http(self.port + 4 + number)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def until(self, condition):
        """As `until`, with time for servers to start, but gives up as soon as the command has ended."""

        def alive_and_true():
            if self.process.poll() is not None:
                raise RuntimeError(f"the command exited with {self.process.returncode}")
            return condition()

        return until(alive_and_true, 2 * TIMEOUT_S)

    def interrupt(self, number=signal.SIGINT):
        """Give the exit code, once the command has ended and left no process behind."""
        children = self.children()
        self.process.send_signal(number)
        code = self.process.wait(60)
        assert not [child for child in children if child.is_running()]
        return code
