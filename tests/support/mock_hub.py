"""A hub on loopback, with one repository under every name. It lists trees and serves files, by branch or commit."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        hub, (_, kind, rest) = self.server, urlparse(self.path).path.partition("/tree/")
        revision, _, name = (rest if kind else self.path.partition("/resolve/")[2]).partition("/")
        commit = hub.branches.get(unquote(revision), revision)
        if hub.status != 200:
            return hub.status, {}, b""
        if commit not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind:
            files = hub.commits[commit].items()
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files]
            return 200, {}, json.dumps(entries).encode()
        data = hub.commits[commit][unquote(name)]
        if self.command == "GET":
            hub.sent.append(unquote(name))
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data

    def do_GET(self):
        status, headers, body = self._answer()
        self.server.after_answer()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.status = f"http://127.0.0.1:{self.server_port}", 200
        self.commits, self.branches = {}, {}
        self.sent = []  # the names of the files that were downloaded
        self.after_answer = lambda: None

    def commit(self, changes, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | changes
        self.branches[branch] = commit
        return commit
