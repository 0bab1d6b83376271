"""The errors that reach a person as one line, with no traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnavailableError(UserError):
    """A whole answer cannot be given right now; asking again later may work."""


class UnknownMessageError(UserError):
    """The shuffle topic holds what this version cannot read. The worker must stop before it commits."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Kafka holds {what}, which this version of adflow does not know; nothing is lost, "
            "so upgrade this worker to the version that wrote it"
        )
