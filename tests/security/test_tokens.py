"""When an OAuth token is fetched, kept and renewed. The broker's side is in test_secured_servers.py."""

import asyncio

import pytest

from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka.clients import TokenProvider
from adflow.settings import Settings
from tests.support.secured import Certificates
from tests.support.tokens import TokenServer


async def test_a_token_is_shared_renewed_early_and_kept_through_an_outage(tmp_path):
    now_s = 0
    with TokenServer(Certificates(tmp_path)) as server:
        settings = Settings(**server.settings("root"), kafka_oauth_extensions="cluster=lkc-1, pool=a=b")
        tokens = TokenProvider(settings, lambda: now_s)
        assert tokens.extensions() == {"cluster": "lkc-1", "pool": "a=b"}
        assert await asyncio.gather(*(tokens.token() for _ in range(20))) == server.issued * 20

        now_s = 2600
        assert [await tokens.token()] == server.issued
        now_s = 2800
        async with asyncio.timeout(60):
            while await tokens.token() == server.issued[0]:
                await asyncio.sleep(0.01)
        assert len(server.issued) == 2

        server.is_down, now_s = True, 2800 + 3500
        assert await tokens.token() == server.issued[1]
        now_s = 2800 + 3600
        with pytest.raises(UnavailableError, match="HTTP 503"):
            await tokens.fetch()
        asked = len(server.paths)
        with pytest.raises(ConnectionError, match="HTTP 503"):
            await tokens.token()
        assert len(server.paths) == asked

        server.is_down, now_s = False, now_s + 2
        assert await tokens.token() == server.issued[2]


def test_missing_settings_are_named():
    with pytest.raises(UserError, match="ADFLOW_KAFKA_OAUTH_CLIENT_SECRET"):
        TokenProvider(Settings(kafka_oauth_client_id="root"))
