"""The errors that reach a person as one line, with no traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnavailableError(UserError):
    """A whole answer cannot be given right now; asking again later may work."""


class ConflictError(UserError):
    """A change was made from a version that another has replaced since."""

    def __init__(self, message: str, version: int, difference: list[str]) -> None:
        """`version` is the one in force, and `difference` the lines by which it differs."""
        super().__init__(message)
        self.version = version
        self.difference = difference


class UnknownMessageError(UserError):
    """The shuffle topic holds what this version cannot read. The worker must stop before it commits."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Kafka holds {what}, which this version of adflow does not know; nothing is lost, "
            "so upgrade this worker to the version that wrote it"
        )


class BusyError(UnavailableError):
    """A worker has as many requests of one kind as it may take."""
