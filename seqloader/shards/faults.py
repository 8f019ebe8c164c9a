"""Telling a passing fault from a refusal, in the errors of each store's client.

No two clients raise the same classes, but most keep the server's reply in the error or in its
cause. So the status decides, unless the store says in words that it means something else.
"""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

_BY_STATUS = {404: FileNotFoundError, **dict.fromkeys((401, 403, 407), PermissionError)}
_THROTTLED = re.compile(
    r"SlowDown|Throttling|RequestLimitExceeded|RequestTimeout\b|ServerBusy|rateLimitExceeded"
    r"|rate limit|(exceed\w*( \w+)*) quota|quota exceeded",
    re.IGNORECASE,
)
_FETCH_FAILED = re.compile("(Credential|Metadata)RetrievalError")
# A client whose provider does not answer finds no credentials, or goes on without any.
_LACKS_CREDENTIALS = re.compile(
    r"^\w*(Credential|Token|Refresh)\w*Error:|ExpiredToken|TokenRefreshRequired|Anonymous caller"
    r"|NoAuthenticationInformation|token (is|has) expired",
    re.MULTILINE,
)
# gcsfs and http.client keep nothing of these replies but words.
_REFUSED = re.compile(r"^OSError: Forbidden: |Tunnel connection failed: 40[137]|\(InvalidToken\)")
# The words of http.client, httpx, requests and aiohttp. All but the last go on to quote the value.
_BAD_HEADER = re.compile(
    r"(Invalid|Illegal) header (value|name)|character.* in header|detected in headers"
)


class Fault(NamedTuple):
    """What an error means."""

    kind: type[OSError] = ConnectionError  # to raise, at once or in the end
    is_passing: bool = False
    wait: float = 0  # seconds for which the server has asked to be left alone
    needs_credentials: bool = False  # which a new client may find


def fault_of(error: BaseException, has_worked: bool) -> Fault:
    """What an error means. Credentials that have worked, and are now missing, may come back."""
    if is_bad_header(error):
        return Fault(OSError)
    status, headers = reply_in(error)
    text = "\n".join(f"{type(each).__name__}: {each}" for each in _causes(error))
    text = re.sub(r"(?<!\S)\S*/\S*", "", text)  # a path may hold any word
    is_login = "ClientAuthenticationError:" in text  # Azure's, from the store or from a provider
    is_busy = status >= 500 or status in (408, 429) or (status == 403 and "retry-after" in headers)
    if is_busy or (status != 404 and _THROTTLED.search(text)):
        return Fault(is_passing=True, wait=_wait_in(headers))
    is_failed = bool(_FETCH_FAILED.search(text))
    if is_failed or _LACKS_CREDENTIALS.search(text) or (is_login and not status):
        return Fault(PermissionError, is_failed or has_worked, needs_credentials=True)
    if is_login or isinstance(error, PermissionError) or _REFUSED.search(text):
        return Fault(PermissionError)
    if status >= 300:
        return Fault(_BY_STATUS.get(status, OSError))
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Fault(FileNotFoundError)
    is_misuse = isinstance(error, ValueError | TypeError | LookupError | NotImplementedError)
    is_invalid = getattr(error, "errno", None) == errno.EINVAL or "ValidationError:" in text
    if is_misuse or is_invalid or "CERTIFICATE_VERIFY_FAILED" in text:
        return Fault(OSError)
    return Fault(is_passing=True)


def is_bad_header(error: BaseException) -> bool:
    """Whether a client would not send a header, whose value may be a secret from anywhere."""
    return any(_BAD_HEADER.search(str(each)) for each in _causes(error))


def reply_in(error: BaseException) -> tuple[int, dict[str, str]]:
    """The status of the reply behind an error, or 0, and its headers in lower case."""
    for each in _causes(error):
        response = getattr(each, "response", None)
        if isinstance(response, Mapping):  # botocore's
            status, headers = map(
                response.get("ResponseMetadata", {}).get, ("HTTPStatusCode", "HTTPHeaders")
            )
        elif response is not None:  # Azure's and the Hub's
            status, headers = (getattr(response, n, None) for n in ("status_code", "headers"))
        else:
            status = getattr(each, "status", None) or getattr(each, "code", None)
            headers = getattr(each, "headers", None)
        if isinstance(status, int) and 100 <= status < 600:
            return status, {name.lower(): value for name, value in (headers or {}).items()}
    return 0, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _wait_in(headers: Mapping[str, str]) -> float:
    """Retry-After, which is in seconds or a date, or else the end of a used-up RateLimit."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", asked):
        return float(asked)
    if (date := _time_in(asked)) is not None:  # by the server's clock, which may not be ours
        return max(0, date - (_time_in(headers.get("date", "")) or time.time()))
    used_up = re.search(r"\br=0; ?t=(\d+)", headers.get("ratelimit", ""))
    return float(used_up[1]) if used_up else 0


def _time_in(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz((*parts[:9], parts[9] or 0))
    return None
