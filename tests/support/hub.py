"""A stand-in for the Hub on loopback, which the real client accepts, and which fails on request."""

import contextlib
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from build_variants import PACKAGE, packing

REPO = "org/loss-head"


def build(mark="", backends=packing.BACKENDS, edit=None, **metadata):
    """A repository's files. `mark` is appended to the package, and `edit` is a file, a text in it and a new text."""
    sources = packing.read_sources(PACKAGE)
    if edit is not None:
        name, old, new = edit
        assert sources[name].count(old.encode()) == 1
        sources[name] = sources[name].replace(old.encode(), new.encode())
    sources["__init__.py"] += mark.encode()
    files = {}
    for backend in backends:
        variant = packing.variant_files(sources, backend)
        if metadata:
            variant["metadata.json"] = json.dumps(json.loads(variant["metadata.json"]) | metadata).encode()
        files |= {f"build/torch-{backend}/{name}": data for name, data in variant.items()}
    return files


def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


class Hub(ThreadingHTTPServer):
    """`fault` is None, an HTTP status, "silent", or what befalls the download of `__init__.py`: "cut" or "stalled".

    A silent or stalled request hangs until `fault` is set again. With a `token`, the repository is private.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests, self.posted, self.token = {}, {}, [], [], None
        self._fault, self.fault_over, self.hanging = None, threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def fault(self):
        return self._fault

    @fault.setter
    def fault(self, fault):
        ended, self.fault_over, self._fault = self.fault_over, threading.Event(), fault
        ended.set()
        self.hanging.clear()

    def __exit__(self, *_):
        self.fault = None
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that give up are what these tests are about."""

    def publish(self, files=None, branch="v1"):
        commit = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.branches[branch] = build() if files is None else files, commit
        return commit

    def downloads(self):
        return [path for method, path in self.requests if method == "GET" and "/resolve/" in path]

    def resolve(self, revision):
        return self.branches.get(revision) or next((c for c in self.commits if c.startswith(revision)), None)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url, self.fault_over = self.server, urlsplit(self.path), self.server.fault_over
        path = unquote(url.path)
        if REPO in path or "/organizations/" in path:  # The client also looks up things of its own.
            hub.requests.append((self.command, path))
        if hub.fault == "silent":
            self.stall()
        elif hub.token is not None and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send(401, b"{}")
        elif isinstance(hub.fault, int):
            self.send(hub.fault, b"{}", {"Retry-After": "60"})
        elif path.startswith(f"/api/kernels/{REPO}/"):
            self.api(*path.split("/")[5:], recursive="recursive=true" in url.query.lower())
        elif path.startswith(f"/kernels/{REPO}/resolve/"):
            self.file(*path.split("/", 6)[5:])
        elif path.startswith("/api/organizations/"):
            self.json({"name": "org", "trustedKernelPublisher": False})
        else:
            self.send(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        self.server.posted.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send(403, b"{}")

    def stall(self):
        self.server.hanging.set()
        self.fault_over.wait()
        self.close_connection = True

    def send(self, status, body, headers=(), length=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def api(self, kind, revision="", *folder, recursive):
        hub, commit = self.server, self.server.resolve(revision)
        if kind == "refs":
            branches = [{"name": n, "ref": f"refs/heads/{n}", "targetCommit": c} for n, c in hub.branches.items()]
            return self.json({"branches": branches, "tags": [], "converts": []})
        if commit is None:
            return self.send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self.json({"id": REPO, "sha": commit})
        entries = {}
        for name, data in hub.commits[commit].items():
            parts = name.split("/")
            if tuple(parts[: len(folder)]) != folder:
                continue
            if recursive or len(parts) == len(folder) + 1:
                entries[name] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            else:
                entries["/".join(parts[: len(folder) + 1])] = {"type": "directory", "oid": commit}
        return self.json([{"path": name, **entry} for name, entry in entries.items()])

    def file(self, revision, name):
        hub, commit = self.server, self.server.resolve(revision)
        data = hub.commits.get(commit, {}).get(name)
        if data is None:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
        if hub.fault not in ("cut", "stalled") or self.command == "HEAD" or name.split("/")[2:] != ["__init__.py"]:
            return self.send(200, data, headers)
        self.send(200, data[: len(data) // 2], headers, length=len(data))
        self.close_connection = True
        return self.stall() if hub.fault == "stalled" else None
