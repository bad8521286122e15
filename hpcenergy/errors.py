"""The one exception that users are meant to see."""


class Error(Exception):
    """Bad input. Its text is one line: the cause and then, if there is any, the advice."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}" if self.advice else self.cause


def one_line(error: Exception) -> str:
    """Write another library's exception, with its class, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
