"""The error whose message is meant for the user."""


class TraceError(ValueError):
    """A model, checkpoint or setting that cannot be used. The message names cause and remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise TraceError(message)
