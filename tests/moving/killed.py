"""`python killed.py N ARGUMENTS` runs `adflow ARGUMENTS`, and is killed at its Nth step.

A step is the moment before a commit, and the moment after a commit or a change of topics.
"""

import os
import signal
import sys
from itertools import count

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from adflow.cli.main import main

_steps = count(1)
_fatal = int(sys.argv.pop(1))


def _step():
    if next(_steps) == _fatal:
        os.kill(os.getpid(), signal.SIGKILL)


def _watch(owner, name, before=False):
    original = getattr(owner, name)

    async def watched(*arguments, **options):
        if before:
            _step()
        result = await original(*arguments, **options)
        _step()
        return result

    setattr(owner, name, watched)


_watch(AIOKafkaProducer, "commit_transaction", before=True)
for _name in ("create_topics", "delete_topics", "delete_records"):
    _watch(AIOKafkaAdminClient, _name)
main()
