"""A stand-in for the Hub on loopback.

As the Hub does, it pins files to a commit, pages lists with a Link header, redirects downloads to a CDN that takes
ranges and refuses over 50 GB at once, names errors in X-Error-Code, and tells no stranger which repos are private.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

REVISION = "a" * 40
TOKEN = "hf_standin"
_PIECE = 2**16


@dataclass(frozen=True)
class Sparse:
    """A large file that takes no memory: `head`, then zeros."""

    head: bytes
    size: int
    sha256: str | None = None
    """Of the whole. Without it, one is made up, which will do for reading the header."""

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        return self.head[span].ljust(min(span.stop, self.size) - span.start, b"\0")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}
        self.facts = {}
        """By repo: gated, private, downloads, pipeline_tag."""
        self.revision = REVISION
        self.page_size = 1000
        self.links_to = None
        """Where its pages say that the next one is, if that is not here."""
        self.largest_response = 50 * 10**9
        self.requests = []
        self.downloads = []
        self.header_reads = []
        """Short ranges within a file, which are not among `downloads`."""
        self.received_headers = []
        self.sent_bytes = 0
        self.cut_after = None
        self.silent_after = None
        """An offset in the file, at which it sends nothing more until `wake` is set."""
        self.wake = threading.Event()
        self.bytes_per_s = None
        self.corrupt = False
        self.honours_range = True
        self.refusals = []
        """For the next requests whose path holds the text: (text, status, headers)."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_port}"

    def limit_rate(self, text, reset_s, times=1):
        bucket = "api" if "api" in text else "resolvers"
        headers = {
            "RateLimit": f'"{bucket}";r=0;t={reset_s}',
            "RateLimit-Policy": f'"fixed window";"{bucket}";q=500;w=300',
        }
        self.refusals += [(text, 429, headers)] * times

    def server_close(self):
        self.wake.set()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        self.route, self.query = unquote(url.path), parse_qsl(url.query)
        token = self.headers.get("Authorization", "").partition("Bearer ")[2]
        hub.requests.append(self.path)
        hub.received_headers.append(self.headers)
        if refusal := next((one for one in hub.refusals if one[0] in self.route), None):
            hub.refusals.remove(refusal)
            return self._answer(refusal[1], {"error": "refused"}, refusal[2])
        if token not in ("", TOKEN):
            return self._answer(401, {}, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if self.route == "/api/models":
            return self._search()
        found = re.fullmatch(r"(/api/models|/cdn)?/([^/]+/[^/]+)(?:/(?:tree|resolve)/([^/]+)/?(.*))?", self.route)
        where, repo, revision, name = found.groups() if found else ("", "", "", "")
        facts = hub.facts.get(repo, {})
        if repo not in hub.repos or (facts.get("private") and not token):
            if token:
                return self._answer(404, {}, {"X-Error-Code": "RepoNotFound"})
            return self._answer(401, {}, {"X-Error-Message": "Invalid username or password."})
        has_access = not facts.get("gated") or (token and facts.get("accepted"))
        if revision not in (None, "main", hub.revision):
            return self._answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if where == "/api/models":
            if revision is None:
                return self._answer(200, {"id": repo, "sha": hub.revision, "gated": False} | facts)
            return self._page(_tree(hub.repos[repo], has_access))
        if not has_access:
            return self._answer(403 if token else 401, {}, {"X-Error-Code": "GatedRepo"})
        if name not in hub.repos[repo]:
            return self._answer(404, {}, {"X-Error-Code": "EntryNotFound"})
        if where != "/cdn":
            return self._answer(302, {}, {"Location": f"/cdn{url.path}"})
        with suppress(ConnectionError):
            self._send_file(name, hub.repos[repo][name])
        return None

    def _search(self):
        hub, query = self.server, dict(self.query)
        hits = [
            {"_id": "0", "id": repo, "downloads": 0, "gated": False} | hub.facts.get(repo, {})
            for repo, files in hub.repos.items()
            if all(word in repo.lower() for word in query.get("search", "").lower().split())
            and (query.get("filter") != "gguf" or any(name.endswith(".gguf") for name in files))
        ]
        self._page(sorted(hits, key=lambda hit: -hit["downloads"]) if query.get("sort") == "downloads" else hits)

    def _page(self, items):
        start = int(dict(self.query).get("cursor", 0))
        end = start + self.server.page_size
        query = urlencode([*(pair for pair in self.query if pair[0] != "cursor"), ("cursor", end)])
        host = self.server.links_to or self.server.endpoint
        link = {"Link": f'<{host}{self.route}?{query}>; rel="next"'} if items[end:] else {}
        self._answer(200, items[start:end], link)

    def _send_file(self, name, data):
        hub = self.server
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "") if hub.honours_range else "")
        start, end = (int(span[1]), min(int(span[2] or len(data)) + 1, len(data))) if span else (0, len(data))
        if start >= end > 0 or end - start > hub.largest_response:
            self._answer(416 if start >= end else 400, {})
            return
        is_header = span and span[2] and end - start < 2**20
        (hub.header_reads if is_header else hub.downloads).append((name, start))
        ranged = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if span else {}
        self._begin(206 if span else 200, {"Content-Length": end - start, **ranged})
        data, end = data[::-1] if hub.corrupt else data, min(end, start + (hub.cut_after or end))
        for place in range(start, end, _PIECE):
            if hub.silent_after is not None and place >= hub.silent_after:
                hub.wake.wait()
            piece = data[place : min(place + _PIECE, end)]
            hub.sent_bytes += len(piece)
            self.wfile.write(piece)
            if hub.bytes_per_s:
                time.sleep(len(piece) / hub.bytes_per_s)

    def _answer(self, status, value, headers=None):
        body = json.dumps(value).encode()
        self._begin(status, {"Content-Length": len(body), **(headers or {})})
        self.wfile.write(body)

    def _begin(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()


def _tree(files, has_access):
    folders = sorted({name.rpartition("/")[0] for name in files} - {""})
    entries = [{"type": "directory", "path": folder, "size": 0, "oid": "c" * 40} for folder in folders]
    for name, data in files.items():
        lfs = {"oid": _sha256(data) if has_access else "*" * 64, "size": len(data), "pointerSize": 130}
        entries.append({"type": "file", "path": name, "size": len(data), "oid": "b" * 40, "lfs": lfs})
    return entries


def _sha256(data):
    if isinstance(data, Sparse):
        return data.sha256 or hashlib.sha256(data.head + str(data.size).encode()).hexdigest()
    return hashlib.sha256(data).hexdigest()
