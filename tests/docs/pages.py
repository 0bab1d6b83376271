"""The manual's pages, and the shell commands in them.

A command is a line of a `sh` block, or a `$ ` line of a `console` block. One in a block that is fenced as
`sh parse-only` is never run, and neither is one that runs until it is stopped or names another server.
"""

import re
import shlex
import subprocess
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

from tests.support.waiting import TIMEOUT_S

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/guide/tutorial.md"
WORKER = re.compile(r"(http://)?(localhost|127\.0\.0\.1):6066")

_BLOCK = re.compile(r"^ *```(sh|bash|console)\b(.*)\n((?s:.*?))^ *```", re.MULTILINE)
_NEVER_RUN = {"up", "demo", "worker", "reset"}


class Command(NamedTuple):
    line: str
    parse_only: bool

    @property
    def words(self):
        """The first program and its arguments, less variables, redirections and the rest of a pipe."""
        lexer = shlex.shlex(re.sub(r" 2>", " >", self.line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = dropwhile(re.compile(r"\w+=").match, lexer)
        return list(takewhile(lambda word: not re.fullmatch("[|&;<>]+", word), words))

    @property
    def runs(self):
        program, *arguments = self.words
        if self.parse_only or re.search("://|ADFLOW_KAFKA=|ADFLOW_URL=|--url", self._less_the_worker):
            return False
        if program == "curl":
            return bool(WORKER.search(self.line))
        return program in ("adflow", "faust") and not _NEVER_RUN.intersection(arguments)

    @property
    def _less_the_worker(self):
        return re.sub(f"(--url[ =]|ADFLOW_URL=)?{WORKER.pattern}", "", self.line)


def commands(text):
    for language, flags, block in _BLOCK.findall(text):
        for line in map(str.strip, block.replace("\\\n", " ").splitlines()):
            if language != "console" or line.startswith("$ "):
                command = Command(line.removeprefix("$ "), "parse-only" in flags)
                if re.search(r"\b(adflow|faust|curl|make) ", line) and command.words:
                    yield command


def shell(app, line):
    """Run a line as a user would who has one worker, and check that it succeeds."""
    [worker] = app.workers
    env = app.env(url=worker.url)
    env["PATH"] = f"{app.bin}:{env['PATH']}"
    line = WORKER.sub(worker.url, line).replace("curl ", "curl --fail --noproxy 127.0.0.1 ")
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line],
        cwd=app.folder,
        env=env,
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=TIMEOUT_S,
        check=False,
    )
    assert done.returncode == 0, f"{line}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
    return done
