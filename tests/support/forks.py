"""Starts `adflow` and `faust` as forks of a process that has their imports, which take two seconds each time.

A fork is a process of its own, with the arguments, variables, folder and streams that it was asked for. All
forks share one hash seed and hide a missing import, so the tests of the packages, the demo and the faults
start theirs in the usual way. This file is also the server and each launcher, and so imports little.
"""

import atexit
import json
import os
import select
import signal
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

_PROGRAMS = {"adflow": "adflow.cli.main:main", "faust": "faust.cli.faust:cli"}
# It builds the app from the settings as it is imported.
_NOT_PRELOADED = ("adflow.worker", "adflow.__main__")
_LAUNCHER = """#!/bin/sh
exec "{python}" -I -S "{file}" launch "$0" "$@"
"""


@contextmanager
def launchers():
    """A folder with `adflow` and `faust`, which fork until the block ends."""
    import subprocess
    import tempfile

    # Not below pytest's folder, since a socket's path may have only about 100 bytes.
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:
        folder = Path(name)
        listener.bind(str(folder / "socket"))
        listener.listen()
        for program in _PROGRAMS:
            (folder / program).write_text(_LAUNCHER.format(python=sys.executable, file=__file__))
            (folder / program).chmod(0o755)
        # No thread of a library outlives a fork.
        env = os.environ | {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        # The server ends with its standard input. No signal to our group may keep it from killing its forks.
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
        with subprocess.Popen(command, env=env, **options):
            listener.close()
            yield folder


def is_launcher(program):
    return Path(program).with_name("socket").is_socket()


class Fork:
    """What the tests use of `subprocess.Popen`. It leads a session, and is killed if its caller goes."""

    def __init__(self, command, cwd, env, streams):
        self.args, self.returncode = list(map(str, command)), None
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(str(Path(command[0]).with_name("socket")))
        socket.send_fds(self._link, [b"\n"], streams)
        self._link.sendall(json.dumps([self.args, str(cwd), dict(env)]).encode() + b"\n")
        self.pid = self._receive()

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._link], [], [], timeout)[0]:
            self.returncode = self._receive()
            self._link.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            from subprocess import TimeoutExpired

            raise TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        data = self._link.recv(4, socket.MSG_WAITALL)
        assert data, "the server of forks has ended"
        return int.from_bytes(data, signed=True)


def _send(link, number):
    link.sendall(number.to_bytes(4, signed=True))


def _launch(command):
    fork = Fork(command, Path.cwd(), os.environ, [0, 1, 2])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork.pid, number))
    code = fork.wait()
    sys.exit(code if code >= 0 else 128 - code)


def _preload():
    import gc
    import importlib
    import pkgutil

    import adflow

    for module in pkgutil.walk_packages(adflow.__path__, "adflow."):
        if module.name not in _NOT_PRELOADED:
            importlib.import_module(module.name)
    for name in ("faust.cli.faust", "numpy", "polars"):
        importlib.import_module(name)
    # A collection would touch every object, and so copy the memory that the forks share.
    gc.freeze()


def _serve(listener):
    """Returns only in a fork, with the link to its caller and what that asked for."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        link, _ = listener.accept()
        if not os.fork():
            listener.close()
            _, streams, _, _ = socket.recv_fds(link, 1, 3)
            with link.makefile("rb") as file:
                request = json.loads(file.readline())
            if not (pid := os.fork()):
                return link, streams, *request
            for stream in streams:
                os.close(stream)
            _report_the_end(link, pid)
        link.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _report_the_end(link, pid):
    import threading

    def kill_when_the_caller_goes():
        with suppress(OSError):
            link.recv(1)
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_the_caller_goes).start()
    try:
        _send(link, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _become(link, streams, command, cwd, env):
    import pkgutil

    os.setsid()
    _send(link, os.getpid())
    link.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    # Another path holds another adflow, or a module that changes this one before the rest is imported.
    if (path := env.get("PYTHONPATH")) and path != os.environ.get("PYTHONPATH"):
        sys.path[:0] = path.split(os.pathsep)
        for name in [name for name in sys.modules if name.partition(".")[0] == "adflow"]:
            del sys.modules[name]
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:] = command
    sys.exit(pkgutil.resolve_name(_PROGRAMS[Path(command[0]).name])())


def _exit_at_once(codes):
    """Tearing the modules down would copy all the memory that a fork shares, and cost more than a command."""
    if codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(codes[0])


def _run_forks(listener):
    # It is registered first, so it runs after every thread has ended and after all other handlers.
    atexit.register(_exit_at_once, codes := [])
    _preload()
    try:
        _become(*_serve(listener))
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            codes.append(leaving.code)
        raise


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        _launch(sys.argv[2:])
    else:
        _run_forks(socket.socket(fileno=int(sys.argv[2])))
