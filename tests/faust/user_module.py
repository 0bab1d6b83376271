"""What a user writes to add their own agents: `faust -A tests.faust.user_module worker`."""

import json
import os
import threading
from pathlib import Path

from adflow import app

questions = app.topic(os.environ["QUESTIONS"], value_type=bytes, value_serializer="raw")
answers = app.topic(os.environ["ANSWERS"], value_serializer="json")


@app.agent(questions)
async def answer(stream):
    """Evaluate each question over the tables."""
    async for question in stream:
        id_, expression = json.loads(question)
        await answers.send(value=[id_, eval(expression, {"tables": app.tables, "block": block})])


@app.timer(0.2, on_leader=True)
async def tick():
    Path("ticked").touch()


def block():
    Path("blocked").touch()
    threading.Event().wait()
