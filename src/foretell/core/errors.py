"""The errors that a user can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForetellError(Exception):
    """A problem with a model, a prompt or a setting. The message is one line."""


class UnsupportedModelError(ForetellError):
    """A sound model that this back end cannot run; another may."""


class TooLargeError(ForetellError):
    """A model whose weights do not fit in memory."""

    def __init__(self, message: str, free: int = 0) -> None:
        super().__init__(message)
        self.free = free  # bytes


class ContextLengthError(ForetellError):
    """A prompt that is too long for the model."""


class AnswerError(ForetellError):
    """The model ended its answer, but it breaks its schema or holds a call that is not whole."""


class UnavailableError(ForetellError):
    """Nothing is wrong with the request, and it may succeed later: memory is short, or the engine
    has stopped."""


def cause_of(error: BaseException) -> str:
    """The first paragraph of its message, as one line."""
    return " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Report as a ForetellError whatever a library raises while it handles the user's input."""
    try:
        yield
    except ForetellError:
        raise
    except Exception as error:
        raise ForetellError(f"{problem}: {cause_of(error)}") from error
