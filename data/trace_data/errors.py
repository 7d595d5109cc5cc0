"""The error whose message is meant for the user."""


class DataError(ValueError):
    """A file or task that cannot be used. The message names the place, the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DataError(message)
