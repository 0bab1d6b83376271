"""A task over files, with no server."""

from collections.abc import Callable, Iterable
from typing import Any
from uuid import uuid4

from adflow.engine.batch import ROUND_ROWS, Output
from adflow.engine.driver import Driver
from adflow.engine.topology import Topology
from adflow.formats.schema import Chunk
from adflow.jobs.sessions.agents import build as session_job
from adflow.jobs.sessions.answer import run_task
from adflow.jobs.sessions.task import Task
from adflow.settings import Settings


async def report_sessions(
    settings: Settings,
    actions: Iterable[Chunk],
    users: Iterable[Chunk],
    task: Task,
    now_ms: int,
    on_output: Callable[[Output], None] = lambda output: None,
    on_progress: Callable[[float], None] = lambda done: None,
) -> dict[str, Any]:
    """`on_output` gets the rejects. `on_progress` hears how much of the task is done, once all is read."""

    async def tell(done: float) -> None:
        on_progress(done)

    settings = settings.model_copy(update={"partitions": 1})
    with Driver(Topology(settings, [session_job(settings)]), now_ms, on_output) as driver:
        waiting = 0
        for stage, chunks in (("route_profiles", users), ("route_actions", actions)):
            for chunk in chunks:
                driver.feed(stage, chunk)
                waiting += len(chunk.values)
                if waiting >= ROUND_ROWS:
                    driver.step()
                    waiting = 0
        driver.settle()
        return await run_task(driver, str(uuid4()), task, tell)
