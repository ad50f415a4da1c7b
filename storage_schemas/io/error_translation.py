"""Translates the exceptions of disks and services into errors that name a cause and a remedy."""

import contextlib
import errno
from collections.abc import Iterator

from findling.storage_schemas import errors

_BAD_CREDENTIALS = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"),
    *("NoCredentialsError", "PartialCredentialsError", "ConfigParseError", "ProfileNotFound"),
}
_TRANSIENT = {
    *("ConnectionError", "TimeoutError", "HTTPClientError", "ResponseParserError"),
    *("ClientConnectionError", "ClientPayloadError", "IncompleteReadError"),
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown"),
    *("IncompleteBody", "XAmzContentSHA256Mismatch", "ServiceRequestError", "ServiceResponseError"),
}
_NOT_IMPLEMENTED, _INSUFFICIENT_STORAGE = 501, 507


@contextlib.contextmanager
def explained(action: str, url: str) -> Iterator[None]:
    """Raise findling's errors for storage's. FileNotFoundError and FileExistsError pass through."""
    try:
        yield
    except Exception as error:
        translated = translate(error, action, url)
        if translated is None:
            raise
        # The original holds the server's whole response, which can echo a token.
        raise translated from None


def translate(error: Exception, action: str, url: str) -> Exception | None:
    """Return the error to raise in place of `error`, if any."""
    if isinstance(error, errors.FindlingError):
        return None
    origin = error.__cause__ or error
    response = getattr(origin, "response", None)
    reply = response if isinstance(response, dict) else {}
    web_status = getattr(origin, "status", None) or 0
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or getattr(origin, "status_code", None) or web_status
    # Names, since the libraries behind most URL schemes need not be installed.
    kinds = {kind.__name__ for each in (error, origin) for kind in type(each).__mro__}
    kinds.add(reply.get("Error", {}).get("Code"))
    if web_status >= 400:
        reason: object = f"the server answered {web_status} {getattr(origin, 'message', '')}"
    else:
        described = origin if isinstance(error, FileNotFoundError) else error
        reason = getattr(described, "strerror", None) or str(described) or "no answer"
    cause = f"Cannot {action} {url}: {reason}".partition("\nRequestId")[0].rstrip(". ") + "."
    number = getattr(error, "errno", None)
    if "PreconditionFailed" in kinds:
        return FileExistsError(url)
    if "NoSuchBucket" in kinds:
        return errors.UsageError(cause, "Check the bucket's name, or create it.")
    if kinds & _BAD_CREDENTIALS:
        return errors.CredentialsError(
            cause, "Check the credentials (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, or a role)."
        )
    if number in (errno.ENOSPC, errno.EDQUOT) or status == _INSUFFICIENT_STORAGE:
        return errors.DiskFullError(
            cause, "Free some space (in a store, `findling clean` may), then run it again."
        )
    if kinds & _TRANSIENT or status in (408, 429) or (status >= 500 and status != _NOT_IMPLEMENTED):
        return errors.UnreachableError(
            cause, "Check the network and the service (AWS_ENDPOINT_URL)."
        )
    if web_status >= 400 and web_status != 404:
        return errors.StorageError(cause, "Check the address, and whether it is public.")
    if isinstance(error, FileNotFoundError | FileExistsError):
        return None
    is_forbidden = isinstance(error, PermissionError) or number == errno.EROFS
    if is_forbidden and action in ("write", "delete"):
        return errors.ReadOnlyError(
            cause, "Get permission to write there, or choose another place."
        )
    if "AzureError" in kinds:
        return errors.StorageError(
            cause, "Check the container's name, and the AZURE_STORAGE_* variables."
        )
    if isinstance(error, OSError) or kinds & {"BotoCoreError", "ClientError"}:
        return errors.StorageError(cause, "Check the path and its permissions.")
    return None
