"""Listing and searching the Hub."""

import re

import msgspec

from redkiln.app.library.hub.api import hub_api
from redkiln.app.library.hub.connection import RepoFile
from redkiln.app.library.hub.remote import RemoteFile, Repo
from redkiln.app.library.hub.transfer import download
from redkiln.app.library.local.naming import is_repo_id
from redkiln.engine.common.errors import RedkilnError

__all__ = ["RemoteFile", "Repo", "SearchHit", "download", "list_repo", "search"]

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


def list_repo(repo_id: str) -> Repo:
    if not is_repo_id(repo_id) or repo_id.endswith(".git"):
        raise RedkilnError(f"{repo_id!r} is not a Hub repo name.", "Write it as OWNER/NAME or OWNER/NAME:QUANT.")
    with hub_api(repo_id) as api:
        info = api.model_info(repo_id)
        revision = info.sha or "main"  # pinned, so that all files come from one commit
        tree = api.list_repo_tree(repo_id, recursive=True, revision=revision)
        listed = [_remote_file(entry) for entry in tree if isinstance(entry, RepoFile)]
        task = msgspec.convert(info.pipeline_tag, str | None)
    unsafe = tuple(file.path for file in listed if not _is_safe(file.path))
    return Repo(repo_id, revision, [file for file in listed if _is_safe(file.path)], unsafe, task)


def search(words: str, limit: int = 50) -> list[SearchHit]:
    """Repos that hold GGUF files, the most downloaded first."""
    with hub_api("the search") as api:
        found = api.list_models(
            search=words, filter="gguf", sort="downloads", limit=limit, expand=["downloads", "gated", "pipeline_tag"]
        )
        return msgspec.convert(list(found), list[SearchHit], from_attributes=True)


def _remote_file(entry: RepoFile) -> RemoteFile:
    # A gated repo shows asterisks for the hash, until access is granted.
    sha256 = entry.lfs.sha256 if entry.lfs and re.fullmatch("[0-9a-f]{64}", entry.lfs.sha256) else None
    return msgspec.convert({"path": entry.path, "size": entry.size, "sha256": sha256}, RemoteFile)


def _is_safe(path: str) -> bool:
    return path.isprintable() and not {"", ".", ".."} & set(re.split(r"[/\\]", path))
