"""A web server on loopback that also speaks a little S3, counts its requests and fails on demand."""

import hashlib
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


class MockStore(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.failures = {}, [], []
        self.version = lambda data: {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}
        self.barrier = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def root(self, scheme):
        return f"{self.url}/data" if scheme == "http" else f"{scheme}://data"

    def options(self, scheme):
        once = {"retries": {"total_max_attempts": 1}}
        return {"endpoint_url": self.url, "config_kwargs": once} if scheme == "s3" else {}

    def modified_at(self, seconds):
        self.version = lambda data: {"Last-Modified": formatdate(seconds, usegmt=True)}

    def take(self):
        """The kinds of the requests since the last call."""
        kinds, self.requests = [kind for kind, _ in self.requests], []
        return kinds

    def handle_error(self, request, address):
        """Clients may hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        key, query = unquote(url.path).removeprefix("/data").strip("/"), parse_qs(url.query)
        store.requests.append(("LIST" if "list-type" in query else self.command, self.path))
        if store.barrier:
            store.barrier.wait()
        if store.failures:
            status, code = store.failures.pop()
            self._send(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())
        elif "list-type" in query:
            self._list(query.get("prefix", [""])[0])
        elif key in store.files:
            self._file(store.files[key])
        elif names := self._children(f"{key}/" if key else ""):
            page = "".join(f'<a href="{quote(name)}">link</a>' for name in names)
            self._send(200, page.encode(), {"Content-Type": "text/html"})
        else:
            self._send(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def _children(self, prefix):
        rests = [key.removeprefix(prefix) for key in self.server.files if key.startswith(prefix)]
        return sorted({"".join(rest.partition("/")[:2]) for rest in rests})

    def _list(self, prefix):
        items = ""
        for key in (prefix + name for name in self._children(prefix)):
            if (data := self.server.files.get(key)) is None:
                items += f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
            else:
                facts = f"<Size>{len(data)}</Size><ETag>{self.server.version(data)['ETag']}</ETag>"
                items += f"<Contents><Key>{key}</Key>{facts}</Contents>"
        self._send(200, f"<ListBucketResult>{items}</ListBucketResult>".encode())

    def _file(self, data):
        headers = self.server.version(data)
        if "Range" not in self.headers:
            return self._send(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return self._send(416, b"<Error><Code>InvalidRange</Code></Error>")
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self._send(206, data[first : last + 1], {**headers, "Content-Range": span})

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
