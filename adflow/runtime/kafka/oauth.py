"""Kafka's OAUTHBEARER login."""

import re
from functools import lru_cache

from aiokafka.abc import AbstractTokenProvider

from adflow.errors import UserError
from adflow.oauth import OAuthClient
from adflow.settings import Settings


class TokenProvider(OAuthClient, AbstractTokenProvider):  # type: ignore[misc]
    async def token(self) -> str:
        """For aiokafka, which retries a connection only after an error of its own or an OSError."""
        try:
            return await self.fetch()
        except UserError as error:
            raise ConnectionError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        text = self._settings.kafka_oauth_extensions or ""
        entries = (entry.strip().partition("=") for entry in re.split("[,，]", text))
        return {name: value for name, _, value in entries if name}


@lru_cache(maxsize=8)
def token_provider(settings: Settings) -> TokenProvider:
    """The provider that all clients with these settings share."""
    return TokenProvider(settings)
