"""The two kinds of failure that are shown to people, as one line that names the cause."""


class StartupError(Exception):
    """A command cannot go on as it was asked to."""


class RequestError(Exception):
    """One request is refused or has failed. The message goes to the client as it is."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
