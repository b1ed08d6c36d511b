"""The errors that a user reads. Each message says what was wrong and what to do."""


class StartupError(Exception):
    """The server can't start. The command line prints the message alone."""


class RequestError(Exception):
    """One request can't be served. Each dialect wraps this in its own error object."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class ContextOverflow(RequestError):
    """Agents match on this message and code, to know when to shorten their history."""

    def __init__(self, tokens: int, maximum: int, param: str, *, why: str = "") -> None:
        message = f"prompt is too long: {tokens} tokens > {maximum} maximum"
        super().__init__(message + f" ({why})" * bool(why), param, code="context_length_exceeded")
        self.tokens, self.maximum = tokens, maximum


def one_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".:") if lines else type(error).__name__
