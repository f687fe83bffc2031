"""An HTTP file server on the loopback address that can simulate interrupted transfers."""

import io
import tarfile
from http.server import BaseHTTPRequestHandler, HTTPServer


class _FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start_offset = 0
        if server.supports_ranges:
            range_header = self.headers.get("Range", "bytes=0-")
            start_offset = int(range_header.removeprefix("bytes=").removesuffix("-"))
        server.requests.append((self.path, start_offset))
        if self.path not in server.files:
            self.send_error(404)
            return
        body = server.files[self.path][start_offset:]
        self.send_response(206 if start_offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if server.truncated_response_count > 0:
            body = body[: len(body) // 2]
        self.wfile.write(body)
        server.truncated_response_count -= 1

    def do_HEAD(self):
        self.send_response(200 if self.path in self.server.files else 404)
        self.end_headers()

    def log_message(self, *_):
        pass


class FileServer(HTTPServer):
    """Serves in-memory files at `url`, on an ephemeral port."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _FileRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        """The bytes to serve, by URL path."""
        self.requests = []
        """The URL path and the start offset of each GET request."""
        self.supports_ranges = True
        self.truncated_response_count = 0
        """The number of upcoming responses that send only the first half of their body."""


def make_tar_archive(path, member_name):
    """Return the bytes of a .tar.gz archive that contains the file or directory `path` as `member_name`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add(path, member_name)
    return buffer.getvalue()
