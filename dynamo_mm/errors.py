"""The two kinds of failure that are shown to people, as one line that names the cause."""

# Client libraries look for these words to tell that they should shorten a chat.
CONTEXT_LENGTH_IS = "This model's maximum context length is"


class StartupError(Exception):
    """A command cannot go on as it was asked to."""


class ShortageError(StartupError):
    """It lacks memory or GPUs, which another model might give up."""


class RequestError(Exception):
    """One request is refused or has failed. The message goes to the client as it is."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def too_long(count: int | str, limit: int) -> RequestError:
    return RequestError(
        f"{CONTEXT_LENGTH_IS} {limit} tokens, but the prompt has {count} tokens and the answer "
        "needs at least one more."
    )
