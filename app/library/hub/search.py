"""Listing and searching the Hub. Its own client would wait out a rate limit unseen, and has no timeout for lists."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar
from urllib.parse import quote

import httpx2
import msgspec

from redkiln.app.library.hub.connection import address, endpoint
from redkiln.app.library.hub.remote import RemoteFile, Repo, request
from redkiln.app.library.hub.transfer import download
from redkiln.app.library.local.naming import is_repo_id
from redkiln.engine.common.errors import RedkilnError

__all__ = ["RemoteFile", "Repo", "SearchHit", "download", "list_repo", "search"]

Item = TypeVar("Item")
_CHAT_TASKS = (None, "text-generation", "image-text-to-text", "audio-text-to-text", "video-text-to-text", "any-to-any")


class SearchHit(msgspec.Struct, frozen=True):
    id: str
    downloads: int | None = None
    gated: bool | str | None = False
    pipeline_tag: str | None = None

    @property
    def remarks(self) -> str:
        task = "" if self.pipeline_tag in _CHAT_TASKS else f"not for chat: {self.pipeline_tag}"
        return ", ".join(filter(None, ["gated" if self.gated else "", task]))


class _Info(msgspec.Struct):
    sha: str | None = None
    pipeline_tag: str | None = None


class _Stored(msgspec.Struct):
    oid: str


class _TreeEntry(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    lfs: _Stored | None = None

    @property
    def sha256(self) -> str | None:
        """A gated repo shows asterisks instead, until access is granted."""
        return self.lfs.oid if self.lfs and re.fullmatch("[0-9a-f]{64}", self.lfs.oid) else None

    @property
    def is_safe(self) -> bool:
        return self.path.isprintable() and not {"", ".", ".."} & set(re.split(r"[/\\]", self.path))


def list_repo(repo_id: str) -> Repo:
    if not is_repo_id(repo_id):
        raise RedkilnError(f"{repo_id!r} is not a Hub repo name.", "Write it as OWNER/NAME or OWNER/NAME:QUANT.")
    url = f"{address()}/api/models/{repo_id}"
    with request(url, repo_id) as response:
        info = _decoded(response, _Info)
    revision = info.sha or "main"  # pinned, so that all files come from one commit
    tree = _pages(f"{url}/tree/{quote(revision, safe='')}?recursive=true", repo_id, list[_TreeEntry])
    entries = [entry for entry in tree if entry.type == "file"]
    files = [RemoteFile(entry.path, entry.size, entry.sha256) for entry in entries if entry.is_safe]
    return Repo(
        repo_id, revision, files, tuple(entry.path for entry in entries if not entry.is_safe), info.pipeline_tag
    )


def search(words: str, limit: int = 50) -> list[SearchHit]:
    """Repos that hold GGUF files, the most downloaded first."""
    expand = ["downloads", "gated", "pipeline_tag"]
    query = httpx2.QueryParams(search=words, filter="gguf", sort="downloads", limit=limit, expand=expand)
    return list(islice(_pages(f"{address()}/api/models?{query}", "the search", list[SearchHit]), limit))


def _pages(url: str, subject: str, kind: type[list[Item]]) -> Iterator[Item]:
    seen = set()
    while url not in seen:
        seen.add(url)
        with request(url, subject) as response:
            page = _decoded(response, kind)
            if following := response.links.get("next", {}).get("url"):
                # Always of the endpoint: a mirror passes on the Hub's own links, and the token goes to no other host.
                url = str(httpx2.URL(url).copy_with(raw_path=response.url.join(following).raw_path))
        yield from page


def _decoded(response: httpx2.Response, kind: type[Item]) -> Item:
    try:
        return msgspec.json.decode(response.read(), type=kind)
    except msgspec.DecodeError as error:
        fix = "A proxy or a Wi-Fi sign-in page may be in the way."
        raise RedkilnError(f"{endpoint()} did not answer as the Hub does: {error}.", fix) from error
