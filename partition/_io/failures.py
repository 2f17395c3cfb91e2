"""Make a request again if its failure may pass, and otherwise say what went wrong."""

import errno
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS, FIRST_WAIT, PATIENCE = 6, 0.25, 120  # the last two in seconds
NO_LISTINGS = "The web has no folders or globs, so pass a list of the files' own URLs."
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since each comes from a package that only some protocols install.
_PASSING_ERRORS = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError"),
    *("TransportError", "HTTPClientError", "IncompleteRead", "error_temp"),
}


def retried(request: Callable[[], T]) -> T:
    import tenacity

    # No jitter: tenacity would draw it from the generator that the user has seeded.
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_exponential(FIRST_WAIT),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(PATIENCE),
        reraise=True,
    )(request)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore's
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    return None


def _may_pass(error: BaseException) -> bool:
    if (status := _status(error)) is not None:
        return status in _PASSING_STATUSES
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return bool(names & _PASSING_ERRORS) and not names & {"SSLError", "ClientSSLError"}


def explained(error: Exception, label: str, scrub: Callable[[str], str], note: str) -> Exception:
    """Return a plain error that names the cause, and holds nothing of the library's own."""
    # fsspec reports any failure to look at a web address as a missing file.
    is_disguised = isinstance(error, FileNotFoundError) and label.startswith("http")
    real = (is_disguised and error.__cause__) or error
    status = _status(error)
    cause = scrub(f"{type(real).__name__}: {real}".strip().rstrip(":."))
    cause = cause if status is None else f"HTTP {status} ({cause})"
    if _may_pass(error):
        return ConnectionError(
            f"{label} could not be reached in several tries: {cause}. Check the address and "
            f"the network, or try again later.{note}"
        )
    if status in (401, 403) or isinstance(real, PermissionError):
        return PermissionError(
            f"Access to {label} was refused: {cause}. Check the credentials in the URL or in "
            f"storage_options=, and whether they have expired.{note}"
        )
    if status in (404, 410) or isinstance(real, FileNotFoundError):
        is_glob = label.startswith("http") and "*" in label
        remedy = NO_LISTINGS if is_glob else "Check the URL."
        return FileNotFoundError(f"{label} does not exist. {remedy}{note}")
    if "range requests" in cause:
        return ValueError(
            f"{label} is on a server that gives only whole files. Download it first, or write "
            "'::simplecache::http' in place of '::http'."
        )
    message = f"{label} could not be read: {cause}.{note}"
    for kind in (ImportError, ValueError, TypeError):
        if isinstance(real, kind):
            return kind(message)
    return OSError(errno.EIO, message)
