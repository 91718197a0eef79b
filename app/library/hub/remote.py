"""Requests to the Hub, and what each of its refusals means for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote

import httpx2
from socksio import SOCKSError

from redkiln.app.common.display import duration
from redkiln.app.library.hub import connection
from redkiln.app.library.hub.connection import endpoint
from redkiln.engine.common.errors import RedkilnError

_AGAIN = "Check the network and try again; a download goes on from where it stopped."
_PIECE_BYTES = 2**18


class Refused(RedkilnError):
    """By the Hub, or on the way to it."""


class Passing(Refused):
    """A failure that may end by itself. `wait_s` is the pause that the Hub asked for; `spent_s` was a timeout."""

    def __init__(self, cause: str, fix: str, wait_s: float | None = None, spent_s: float = 0) -> None:
        super().__init__(cause, fix)
        self.wait_s, self.spent_s = wait_s, spent_s


class Unreachable(Passing):
    pass


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int
    sha256: str | None

    @property
    def name(self) -> str:
        """Safe to join to a local folder, whatever the server said."""
        return PurePosixPath(self.path.replace("\\", "/").replace(":", "_")).name


@dataclass(frozen=True)
class Repo:
    id: str
    revision: str
    files: list[RemoteFile]
    unsafe_names: tuple[str, ...] = ()
    """Listed by the server, and left out of `files`."""
    task: str | None = None
    """What its owner says that it is for."""


@contextmanager
def request(url: str, subject: str, headers: dict[str, str] | None = None) -> Iterator[httpx2.Response]:
    """A good answer, its body still to be read. `subject` is what was asked for, as errors name it."""
    if connection.is_offline():
        raise Unreachable(f"The Hub is needed for {subject}, but HF_HUB_OFFLINE is set.", "Unset it.")
    client, timeout, sent = connection.client(), connection.timeout_s(), connection.headers() | (headers or {})
    try:
        with client.stream("GET", url, headers=sent, timeout=timeout) as response:
            if not response.is_success:
                raise _refusal(response, subject, has_token="authorization" in sent)
            yield response
    except (httpx2.UnsupportedProtocol, httpx2.InvalidURL, UnicodeError) as error:
        raise Refused(f"{endpoint()} sent the request for {subject} on to something that is no address.") from error
    except httpx2.ReadTimeout as error:
        raise Passing(f"The Hub sent nothing of {subject} for {duration(timeout)}.", _AGAIN, None, timeout) from error
    except (httpx2.ReadError, httpx2.RemoteProtocolError) as error:
        raise Passing(f"The connection to the Hub broke off during {subject}.", _AGAIN) from error
    except (httpx2.RequestError, SOCKSError) as error:
        raise _unreachable(subject, str(error).rstrip(".") or type(error).__name__) from error


def _unreachable(subject: str, why: str) -> Unreachable:
    if "CERTIFICATE_VERIFY_FAILED" in why:
        hint = "If a proxy or a mirror has its own certificate, name that in SSL_CERT_FILE."
    elif proxies := connection.proxies():
        hint = f"Check the proxy, {' and '.join(proxies)}, or unset it."
    else:
        hint = f"This PC may be offline. {_AGAIN}"
    return Unreachable(f"Cannot reach {endpoint()} for {subject}: {why}.", hint)


def read_span(repo: Repo, file: RemoteFile, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Pieces, each with its place in the file. A server that ignores Range sends all of it, from 0."""
    url = f"{connection.address()}/{repo.id}/resolve/{quote(repo.revision, safe='')}/{quote(file.path)}"
    headers = {"Accept-Encoding": "identity"}
    if start or end < file.size:
        headers["Range"] = f"bytes={start}-{end - 1 if end < file.size else ''}"
    with request(url, repo.id, headers) as response:
        place = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
        if not response.headers.get("Content-Range", f"bytes {place}-").startswith(f"bytes {place}-"):
            raise RedkilnError(f"The server sent another part of {file.name} than was asked for.", "Try again.")
        for piece in response.iter_bytes(_PIECE_BYTES):
            yield place, piece
            place += len(piece)


def _refusal(response: httpx2.Response, subject: str, has_token: bool) -> Refused:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    message = response.headers.get("X-Error-Message", "")
    if code == "GatedRepo":
        terms = f"Accept its terms at {endpoint()}/{subject}"
        if has_token:
            return Refused(f"{subject} is gated, and your token has no access yet.", f"{terms}.")
        return Refused(f"{subject} is gated: its owner decides who may download it.", f"{terms}, and set HF_TOKEN.")
    if code == "EgressLimitReached":
        return Refused("Your Hub account has used up its download allowance.", "Try again when it is renewed.")
    if code in ("RevisionNotFound", "EntryNotFound"):
        cause = f"{subject} changed on the Hub, which no longer has that file (HTTP {status})."
        return Refused(cause, "Try again, to get what it has now.")
    if status == 401 and message.startswith("Invalid credentials"):
        return Refused("The Hub does not accept your token (HTTP 401).", "Renew HF_TOKEN, or unset it.")
    if status == 403 and message and code != "RepoNotFound":  # a disabled repo, or a token with too few rights
        return Refused(f"The Hub refuses {subject} (HTTP 403): {message}")
    if status == 407:
        return Refused(
            "The proxy wants a user and a password (HTTP 407).", "Write it as http://USER:PASSWORD@HOST:PORT."
        )
    if status in (401, 403, 404):
        # The Hub does not tell a stranger whether a repo is private or missing.
        fix = "Check the name; a private repo needs HF_TOKEN."
        return Refused(f"The Hub has no {subject} that you may read (HTTP {status}).", fix)
    if status == 429:
        wait_s = _asked_wait_s(response)
        fix = f"Try again in {'a few minutes' if wait_s is None else duration(wait_s)}."
        fix += "" if has_token else " With HF_TOKEN set, the limit is higher."
        return Passing("The Hub's rate limit is reached (HTTP 429).", fix, wait_s)
    failure = Passing if status >= 500 else Refused
    return failure(f"The Hub failed on {subject} (HTTP {status}). {message}".strip(), "Try again in a few minutes.")


def _asked_wait_s(response: httpx2.Response) -> int | None:
    # Every answer carries RateLimit; it explains a 429 only where nothing remains.
    if (limit := connection.parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else None
