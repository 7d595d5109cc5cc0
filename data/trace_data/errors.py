"""The error whose message is meant for the user."""


class DataError(ValueError):
    """A file or task that cannot be used.

    The message is meant for the user. It gives the cause and, for a fault in a file, the file's
    name and usually the line.
    """


def require(condition: object, message: str) -> None:
    if not condition:
        raise DataError(message)
