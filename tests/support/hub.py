"""A stand-in for the Hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REVISION = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}
        self.downloads = []
        self.cut_after = None
        self.corrupt = False
        self.honours_range = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        api = re.match(r"/api/models/([^/]+/[^/?]+)(/tree/)?", self.path)
        file = re.match(rf"/([^/]+/[^/]+)/resolve/{REVISION}/(.+)", self.path)
        files = self.server.repos.get((api or file)[1]) if api or file else None
        if files is None:
            self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif api:
            listing = [_entry(name, data) for name, data in files.items()]
            self._answer(200, json.dumps(listing if api[2] else {"id": api[1], "sha": REVISION}).encode())
        else:
            self._send_file(file[2], files[file[2]])

    def _send_file(self, name, data):
        hub = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.honours_range else 0
        hub.downloads.append((name, start))
        self._answer(206 if start else 200, (data[::-1] if hub.corrupt else data)[start:], limit=hub.cut_after)

    def _answer(self, status, body, headers=None, limit=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body[:limit])


def _entry(name, data):
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return {"type": "file", "path": name, "size": len(data), "oid": "b" * 40, "lfs": lfs}
