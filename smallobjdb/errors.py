"""The exceptions and warnings that a caller can cause. Each message is one sentence that names the cause."""

from smallobjdb.escaping import escape_terminal_controls


class Error(Exception):
    """The base of every error that a user can cause."""

    def __str__(self) -> str:
        return escape_terminal_controls(super().__str__())


class UsageError(Error):
    """An argument is missing or invalid."""


class NotFoundError(Error):
    """A store, file, picture, item, object or correction does not exist."""


class UnreadableError(Error):
    """An input file cannot be read. The message gives the cause; the caller adds the file's name."""


class MissingFileError(NotFoundError, UnreadableError):
    """A file that is given as a query does not exist."""


class DamagedError(Error):
    """A store's data is corrupt."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem or message
        """The description of the corruption, without the store's name or recovery advice."""


class BusyError(Error):
    """The write lock was not acquired within the timeout."""


class UnreachableError(Error):
    """A shard is missing, or its worker does not respond."""


class CancelledError(Error):
    """A call stopped because its `cancel` event was set. What it had committed remains."""


class TimedOutError(CancelledError, TimeoutError):
    """A call stopped because its `timeout` expired."""


def get_error_type(cause: OSError) -> type[Error]:
    """Return the class of the error that reports a failure to open a file."""
    return NotFoundError if isinstance(cause, FileNotFoundError) else Error


class Notice(UserWarning):
    """A warning about a call that succeeded, issued through `warnings`."""

    def __str__(self) -> str:
        return escape_terminal_controls(super().__str__())
