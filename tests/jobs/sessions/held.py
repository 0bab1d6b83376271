"""`faust`, in which a task with the seed "held" stops half-way until the file `go` exists."""

import time
from pathlib import Path

from faust.cli.faust import cli

from adflow.jobs.sessions import answer
from adflow.jobs.sessions.routes import NEWS_EVERY_S

_select = answer.select


def select(view, task, days, slots):
    if task["seed"] == "held" and view.shard.index == 1:
        time.sleep(NEWS_EVERY_S)
    while task["seed"] == "held" and view.shard.index == 2 and not Path("go").exists():
        time.sleep(0.05)
    return _select(view, task, days, slots)


if __name__ == "__main__":
    answer.select = select
    cli()
