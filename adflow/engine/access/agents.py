"""The agents and local queries that every app has for tokens, the audit and forgetting."""

from adflow.engine.access.tokens import keep_tokens, tokens_part
from adflow.engine.job import Job

ACCESS = Job("access", (keep_tokens,), (tokens_part,))
