"""Error types, each with an HTTP status and a stable error code."""

from http import HTTPStatus
from typing import Any, ClassVar

from pydantic import BaseModel, Field, ValidationError


class Problem(BaseModel):
    """An RFC 9457 problem details object."""

    title: str
    status: int
    code: str = Field(description="A stable error code.")
    detail: str = Field(description="The cause, and how to fix it.")


class ServiceError(Exception):
    """An expected error, whose message tells the user how to fix it."""

    status: ClassVar[int] = 500

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling. The default passes only `args` to the constructor."""
        return type(self), (self.code, str(self)), vars(self)

    def to_problem(self) -> Problem:
        title = HTTPStatus(self.status).phrase
        return Problem(title=title, status=self.status, code=self.code, detail=str(self))


class UnreadableError(ServiceError):
    status = 400


class UnauthorizedError(ServiceError):
    status = 401


class NotFoundError(ServiceError):
    status = 404


class TooSlowError(ServiceError):
    status = 408


class TooLargeError(ServiceError):
    status = 413


class UnsupportedError(ServiceError):
    status = 415


class InvalidError(ServiceError):
    status = 422


class HeadersTooLargeError(ServiceError):
    status = 431


class UnavailableError(ServiceError):
    status = 503


def make_body_too_large_error(max_bytes: int) -> TooLargeError:
    return TooLargeError("body_too_large", f"The body exceeds the limit of {max_bytes:,} bytes.")


def make_batch_too_large_error(max_batch: int) -> TooLargeError:
    return TooLargeError("batch_too_large", f"The batch exceeds {max_batch:,} items. Split it.")


def make_overloaded_error(cause: str) -> UnavailableError:
    return UnavailableError("overloaded", f"The server has too many {cause}. Retry shortly.")


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's first three errors in one line, without the input values."""
    return "; ".join(
        ".".join(str(part)[:60] for part in entry["loc"])
        + (": " if entry["loc"] else "")
        + entry["msg"].removeprefix("Value error, ")
        for entry in error.errors(include_url=False, include_input=False)[:3]
    )
