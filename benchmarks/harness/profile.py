"""Profiles running workers with py-spy, which is no dependency: install it by hand."""

import re
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from adflow.supervisor import MissingProgramError, find_program

_SHOWN = 30
# A thread that waits for work. py-spy takes it for busy while it also waits for a core.
_WAITING = ("_worker (concurrent/futures/", "EpollSelector.select ")
_LINE_NUMBER = re.compile(r":\d+\)$")


def find_py_spy() -> str:
    if not (program := find_program("py-spy")):
        raise MissingProgramError("--profile needs py-spy on the PATH: pip install py-spy")
    return program


@contextmanager
def profiled(pids: list[int], folder: Path) -> Iterator[None]:
    """Write each process's stacks into the folder, in the form that flame graphs are drawn from."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {pid: folder / f"worker-{number}.txt" for number, pid in enumerate(pids, 1)}
    spies = []
    for pid, file in files.items():
        file.unlink(missing_ok=True)
        command = [find_py_spy(), "record", "--format", "raw", "--pid", str(pid), "--output", file]
        spies.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    try:
        yield
    finally:
        for spy in spies:
            spy.send_signal(signal.SIGINT)
            spy.wait()
        _summarise([file for file in files.values() if file.exists()])
        click.echo(f"  The stacks are in {folder}")


def _summarise(files: list[Path]) -> None:
    """Time in a library goes to the line of adflow that called it."""
    lines, functions, total = Counter[str](), Counter[str](), 0
    for file in files:
        for row in file.read_text().splitlines():
            stack, _, samples = row.rpartition(" ")
            frames = stack.split(";")
            if frames[-1].startswith(_WAITING):
                continue
            own = [frame for frame in frames if "(adflow/" in frame] or frames[-1:]
            total += int(samples)
            lines[own[-1]] += int(samples)
            functions.update({_LINE_NUMBER.sub(")", frame): int(samples) for frame in own})
    for title, counts in {"Functions, with all that they call": functions, "Lines": lines}.items():
        click.echo(f"  {title}:")
        for frame, samples in counts.most_common(_SHOWN):
            click.echo(f"  {samples / total:7.1%}  {frame}")
