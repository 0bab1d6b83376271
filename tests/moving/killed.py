"""`python killed.py N ARGUMENTS` runs `adflow ARGUMENTS`, and is killed at its Nth step.

A step is the moment before a commit, and the moment after a commit or a change of topics. Topics that are
created side by side are one step, at the first of Kafka's answers.
"""

import os
import signal
import sys

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from adflow.cli.main import main

_steps = []
_fatal = int(sys.argv.pop(1))


def _step(name):
    if name == "create_topics" and _steps[-1:] == [name]:
        return
    _steps.append(name)
    if len(_steps) == _fatal:
        os.kill(os.getpid(), signal.SIGKILL)


def _watch(owner, name, before=False):
    original = getattr(owner, name)

    async def watched(*arguments, **options):
        if before:
            _step(name)
        result = await original(*arguments, **options)
        _step(name)
        return result

    setattr(owner, name, watched)


_watch(AIOKafkaProducer, "commit_transaction", before=True)
for _name in ("create_topics", "delete_topics", "delete_records"):
    _watch(AIOKafkaAdminClient, _name)
main()
