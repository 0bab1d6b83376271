"""What a caller may do."""

from typing import Literal, NamedTuple, get_args

# Each role may do all that the roles before it may.
Role = Literal["metrics", "read", "operate"]
ROLES: tuple[Role, ...] = get_args(Role)


class Caller(NamedTuple):
    # The name of the caller's token, or None in an app that has no token.
    name: str | None
    role: Role

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


SHARED_TOKEN = Caller("ADFLOW_API_TOKEN", "operate")
# Any program on this machine, when the worker asks for no token.
ANYONE = Caller(None, "operate")
