"""The errors that users are meant to see."""

from pydantic import ValidationError


class VlmcError(Exception):
    """Bad input or a bad environment. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    field = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{field}: {message}" if field else message
