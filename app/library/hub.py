"""Listing and downloading a Hub repo. The Hub's own downloader starts from zero after a kill; this one resumes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx2
from huggingface_hub import HfApi, RepoFile, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from redkiln.app.library.store import require_room
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Progress

_TIMEOUT_S = 60
_PIECE_BYTES = 2**20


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


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


@contextmanager
def _explained(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise RedkilnError(f"{repo_id!r} is not a Hub repo name.", "Write it as OWNER/NAME.") from error
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at {_endpoint()}/{repo_id}, and set HF_TOKEN."
        raise RedkilnError(f"{repo_id} is gated.", fix) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            fix = "Check the name; a private repo needs HF_TOKEN."
            raise RedkilnError(f"The Hub has no {repo_id} that you may read (HTTP {status}).", fix) from error
        cause = "is limiting your requests" if status == 429 else "failed"
        raise RedkilnError(f"The Hub {cause} (HTTP {status}).", "Try again in a few minutes.") from error
    except errors.OfflineModeIsEnabled as error:
        raise RedkilnError(f"{repo_id} needs a download, but HF_HUB_OFFLINE is set.", "Unset it.") from error
    except httpx2.TransportError as error:
        raise RedkilnError(
            f"Cannot reach {_endpoint()} for {repo_id}: {str(error) or type(error).__name__}.",
            "Check the network and try again; a download goes on from where it stopped.",
        ) from error


def list_repo(repo_id: str) -> Repo:
    api = HfApi(endpoint=_endpoint())
    with _explained(repo_id):
        # Pinned, so that all files come from one commit.
        revision = api.model_info(repo_id, timeout=_TIMEOUT_S).sha or "main"
        entries = api.list_repo_tree(repo_id, recursive=True, revision=revision)
        files = [
            RemoteFile(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else None)
            for entry in entries
            if isinstance(entry, RepoFile)
        ]
    return Repo(repo_id, revision, files)


def download(repo: Repo, files: list[RemoteFile], folder: Path, spare_bytes: int = 0) -> Iterator[Progress]:
    """Fetch what `folder` lacks of `files`, once sure that they and `spare_bytes` more will fit."""
    folder.mkdir(parents=True, exist_ok=True)
    total = sum(file.size for file in files)
    present = sum(max(_size_of(folder / file.name), _size_of(_part(repo, file, folder))) for file in files)
    require_room(repo.id, total - present + spare_bytes, folder)
    done = 0
    for file in files:
        if not _is_complete(folder / file.name, file):
            for received in _fetch(repo, file, _part(repo, file, folder)):
                yield Progress(f"Downloading {repo.id.partition('/')[2]}", done + received, total, "bytes")
            yield Progress(f"Checking {file.name}")
            _finish(file, _part(repo, file, folder), folder / file.name)
        done += file.size


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _part(repo: Repo, file: RemoteFile, folder: Path) -> Path:
    # Named after the content, so that a file which changed on the Hub starts afresh.
    content = hashlib.sha256((file.sha256 or repo.revision).encode()).hexdigest()[:12]
    return folder / f"{file.name}.{content}.part"


def _is_complete(path: Path, file: RemoteFile) -> bool:
    if not path.exists() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as content:
        return file.sha256 is None or hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _fetch(repo: Repo, file: RemoteFile, part: Path) -> Iterator[int]:
    part.touch()
    received = part.stat().st_size
    yield received
    if received >= file.size:
        return
    url = hf_hub_url(repo.id, file.path, revision=repo.revision, endpoint=_endpoint())
    headers = (
        build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={received}-"} if received else {})
    )
    with (
        _explained(repo.id),
        get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True) as response,
    ):
        hf_raise_for_status(response)
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            received = 0
        with part.open("ab" if received else "wb") as output:
            for piece in response.iter_bytes(_PIECE_BYTES):
                received += output.write(piece)
                yield received


def _finish(file: RemoteFile, part: Path, target: Path) -> None:
    if part.stat().st_size < file.size:
        raise RedkilnError(f"The download of {file.name} broke off.", "Try again: it goes on from where it stopped.")
    if not _is_complete(part, file):
        part.unlink()
        raise RedkilnError(f"{file.name} arrived damaged: it does not match the Hub's SHA-256.", "Try again.")
    part.replace(target)
