"""The agents and local queries that every app has for tokens, the audit and forgetting."""

from adflow.engine.access.audit_query import audit_part
from adflow.engine.access.forget import forget, forget_progress_part, remains_part
from adflow.engine.access.forgotten_rejects import rejects_forgotten_part
from adflow.engine.access.tokens import keep_tokens, tokens_part
from adflow.engine.job import Job

ACCESS = Job(
    "access",
    (keep_tokens, forget),
    (tokens_part, audit_part, forget_progress_part, remains_part, rejects_forgotten_part),
)
