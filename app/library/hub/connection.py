"""What the environment says about reaching the Hub: its address, the token, a proxy and a timeout.

Any of these may hold a secret, so no message quotes a value, nor a library's complaint about one.
"""

import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from urllib.request import getproxies

import httpx2

from redkiln.engine.common.errors import RedkilnError

__all__ = [
    "HfApi",
    "RepoFile",
    "address",
    "client",
    "endpoint",
    "headers",
    "is_offline",
    "parse_ratelimit_headers",
    "proxies",
    "set_client_factory",
    "timeout_s",
]

_TIMEOUT_S, _LONGEST_TIMEOUT_S = 20.0, 86_400.0
_SOCKS_PORT = 1080
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "SSLKEYLOGFILE")
_ESCAPE_HINT = "In a password, write / as %2F, ? as %3F and # as %23."


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """For a library that takes these from the environment alone. Only those that are set are changed."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        os.environ.update(before)


# The Hub's client fails to import unless these are whole numbers, and warns about variables that we do not use.
with _variables({"HF_HUB_DOWNLOAD_TIMEOUT": "0", "HF_HUB_ETAG_TIMEOUT": "0"}), warnings.catch_warnings(action="ignore"):
    from huggingface_hub import HfApi, RepoFile, constants, set_client_factory
    from huggingface_hub.constants import is_offline_mode as is_offline
    from huggingface_hub.utils import get_token_to_send, parse_ratelimit_headers  # type: ignore[attr-defined]

constants.HF_HUB_DISABLE_TELEMETRY = True  # for the request that it makes itself, to renew a login


def address() -> str:
    """For requests. It may hold a password."""
    given = os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co"
    if _parsed(given, ("http", "https")) is None:
        fix = f"Set it to https://HOST, or unset it. {_ESCAPE_HINT * ('@' in given)}"
        raise RedkilnError("HF_ENDPOINT is not an address.", fix.strip())
    return given.rstrip("/")


def endpoint() -> str:
    """For messages."""
    return _shown(httpx2.URL(address()))


def headers() -> dict[str, str]:
    """Ours, as the client's own describe the machine, and cost a request of their own."""
    variable = next(filter(os.environ.get, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")), None)
    where = variable or f"The token in {constants.HF_TOKEN_PATH}"
    fix = f"Copy the token again, with no quotes, or {'unset it' if variable else 'delete that file'}."
    try:
        token = get_token_to_send(None)
    except UnicodeError:
        raise RedkilnError(f"{where} is not plain text.", fix) from None
    except (OSError, httpx2.HTTPError) as error:
        raise RedkilnError(f"{where} cannot be read ({type(error).__name__}).", fix) from None
    if token and (odd := re.search(r"""[^!-~]|["']""", token)):
        raise RedkilnError(f"{where} holds {odd[0]!a} at place {odd.start() + 1}, which no token does.", fix)
    return {"user-agent": "redkiln"} | ({"authorization": f"Bearer {token}"} if token else {})


def timeout_s() -> float:
    seconds = math.nan
    with suppress(ValueError):
        seconds = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "").strip() or 0)
    if not seconds >= 0:
        raise RedkilnError("HF_HUB_DOWNLOAD_TIMEOUT is not a number of seconds.", "Set it to one, or unset it.")
    return min(seconds, _LONGEST_TIMEOUT_S) or _TIMEOUT_S


def proxies() -> list[str]:
    """For messages."""
    return list(dict.fromkeys(map(_shown, _proxy_urls().values())))


def client() -> httpx2.Client:
    """Shared, so that connections are used again."""
    corrected = {f"{scheme}_proxy": str(url) for scheme, url in _proxy_urls().items()}
    values = {
        name: corrected[name.lower()] for name, value in os.environ.items() if value and name.lower() in corrected
    }
    others = getproxies().get("no"), *map(os.environ.get, _CERTIFICATE_VARIABLES)
    return _client(tuple(values.items()), others)


@lru_cache(maxsize=1)
def _client(proxy_variables: tuple[tuple[str, str], ...], _depends_on: object) -> httpx2.Client:
    try:
        with _variables(dict(proxy_variables)):
            return httpx2.Client(follow_redirects=True)
    except OSError as error:
        names = " or ".join(filter(os.environ.get, _CERTIFICATE_VARIABLES)) or "This PC's list of certificates"
        raise RedkilnError(f"{names} cannot be used: {error.strerror or error}.", "Correct it, or unset it.") from error


def _proxy_urls() -> dict[str, httpx2.URL]:
    found, urls = getproxies(), {}
    for scheme in filter(found.get, ("https", "http", "all")):
        given = found[scheme].strip()
        # GNOME and Clash write socks:// for SOCKS5.
        given = re.sub(r"(?i)^socks://", "socks5://", given) if "://" in given else f"http://{given}"
        if (url := _parsed(given, ("http", "https", "socks5", "socks5h"))) is None:
            names = (name for name, value in os.environ.items() if value == found[scheme])
            name = next((one for one in names if one.lower() == f"{scheme}_proxy"), "The system's proxy setting")
            fix = f"Write it as http://HOST:PORT or socks5://HOST:PORT. {_ESCAPE_HINT * ('@' in given)}"
            raise RedkilnError(f"{name} is not the address of an HTTP or SOCKS5 proxy.", fix.strip())
        urls[scheme] = url.copy_with(port=url.port or _SOCKS_PORT) if url.scheme.startswith("socks") else url
    return urls


def _parsed(text: str, schemes: tuple[str, ...]) -> httpx2.URL | None:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(text)
        url.raw_host.decode().encode("idna")  # as the resolver will
        # An unescaped password can pass for a port and a path.
        is_plain = not (url.query or url.fragment or "@" in url.path or "%" in url.host)
        if url.scheme in schemes and url.host and is_plain and 0 <= (url.port or 0) < 2**16:
            return url
    return None


def _shown(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}{url.path}".rstrip("/")
