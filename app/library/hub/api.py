"""The Hub's own client, with its requests made by `remote.request`.

Left to itself it has no timeout, waits out a rate limit unseen, and sends the token to whichever host a page names
as its next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import httpx2

from redkiln.app.library.hub import connection
from redkiln.app.library.hub.remote import request
from redkiln.engine.common.errors import RedkilnError


@dataclass
class _Listing:
    subject: str
    asked: set[bytes] = field(default_factory=set)


_LISTING: ContextVar[_Listing | None] = ContextVar("listing", default=None)


@contextmanager
def hub_api(subject: str) -> Iterator[connection.HfApi]:
    """`subject` is what is asked for, as errors name it. Read all the pages inside the block."""
    try:
        with _during(_Listing(subject)):
            yield connection.HfApi(connection.endpoint(), token=False)
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # the client checks no answer's shape
        fix = "A proxy or a Wi-Fi sign-in page may be in the way."
        raise RedkilnError(f"{connection.endpoint()} did not answer as the Hub does: {error}.", fix) from error


@contextmanager
def _during(listing: _Listing | None) -> Iterator[None]:
    before = _LISTING.set(listing)
    try:
        yield
    finally:
        _LISTING.reset(before)


class _Transport(httpx2.BaseTransport):
    def handle_request(self, asked: httpx2.Request) -> httpx2.Response:
        if (listing := _LISTING.get()) is None:  # a login's renewal, or another user of the client in this process
            return connection.client().send(asked, stream=True, follow_redirects=False)
        # Always of the endpoint: a mirror passes on the Hub's own links, and the token goes to no other host.
        url = httpx2.URL(connection.address()).copy_with(raw_path=asked.url.raw_path)
        listing.asked.add(url.raw_path)
        with _during(None), request(str(url), listing.subject) as response:
            page = httpx2.Response(response.status_code, content=response.read())
        following = response.links.get("next", {}).get("url")
        if following and (path := response.url.join(following).raw_path) not in listing.asked:
            page.headers["Link"] = f'<{asked.url.copy_with(raw_path=path)}>; rel="next"'
        return page


connection.set_client_factory(lambda: httpx2.Client(transport=_Transport(), follow_redirects=True))
