import asyncio

import pytest
from aiohttp import web

from adflow.errors import UserError
from adflow.settings import Settings
from adflow.web.guard import Guard
from adflow.web.turns import one_at_a_time


@pytest.mark.parametrize("bind", ["0.0.0.0", "::", "", "192.0.2.1", "adflow.example"])
def test_any_address_but_loopback_needs_a_token(bind):
    with pytest.raises(UserError, match="ADFLOW_API_TOKEN"):
        Guard(Settings(), bind)
    Guard(Settings(api_token="a-token"), bind)


def test_a_worker_with_no_token_refuses_to_listen_on_every_address(make_traffic):
    worker = make_traffic().app.worker("--web-bind", "0.0.0.0", wait=False)
    assert worker.wait() == 1
    assert "ADFLOW_API_TOKEN" in worker.log
    assert "Traceback" not in worker.log


async def test_a_costly_answer_waits_for_its_turn_and_is_then_refused():
    may_end = asyncio.Event()
    answer = one_at_a_time(may_end.wait, "what-if", wait_s=0.2)
    first = asyncio.create_task(answer())
    await asyncio.sleep(0)
    with pytest.raises(web.HTTPTooManyRequests):
        await answer()
    may_end.set()
    assert [await first, await answer()] == [True, True]
