"""The errors that reach a person as one line, with no traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""


class UnavailableError(UserError):
    """A whole answer cannot be given right now; asking again later may work."""
