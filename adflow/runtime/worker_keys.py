"""How workers know each other over HTTP, with no secret to set up.

Each process makes a random key and sends its hash when it joins the group. Every assignment lists the
members' hashes. So a key proves that Kafka let its holder join, and describing the group reveals no key.
"""

import secrets
from collections.abc import Collection

from adflow.engine.access.tokens import hash_token

WORKER_KEY_HEADER = "Adflow-Worker-Key"
# In a request that a worker makes for someone else: that caller's name and role, as a JSON list.
CALLER_HEADER = "Adflow-Caller"


class WorkerKeys:
    def __init__(self) -> None:
        self.own = secrets.token_urlsafe(32)
        self.own_hash = hash_token(self.own)
        # As of the last assignment.
        self.member_hashes: Collection[str] = ()

    def is_of_a_member(self, key: str) -> bool:
        return hash_token(key) in self.member_hashes
