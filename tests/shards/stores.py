"""Servers on loopback that answer as a test tells them to, or as each store does."""

import datetime
import hashlib
import ipaddress
import json
import re
import select
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

DATE = "Tue, 14 Nov 2023 22:13:20 GMT"


class Reply(NamedTuple):
    status: int
    headers: dict | None = None
    body: object = b""


class ScriptedServer(ThreadingHTTPServer):
    """`answer(request)` gives each `Reply`. As a proxy, it also tunnels to ports on loopback."""

    request_queue_size = 64

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.bytes_sent = answer, [], 0
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a client has hung up

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _noted(self):
        parts = {name: getattr(self, name) for name in ("command", "path", "headers")}
        self.server.requests.append(request := SimpleNamespace(**parts, time=time.monotonic()))
        return request

    def do_GET(self):
        status, headers, body = self.server.answer(self._noted())
        if not isinstance(body, bytes | memoryview):
            body = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def do_CONNECT(self):
        port = int(self._noted().path.rpartition(":")[2])
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def log_message(self, *arguments):
        pass


def range_of(data, request, tag='"v1"', most=None, more=None):
    headers = {"ETag": tag, "Last-Modified": DATE, **(more or {})}
    if not (asked := request.headers["x-ms-range"] or request.headers["Range"]):
        return Reply(200, headers, data)
    first, last = map(int, re.findall(r"\d+", asked))
    if not (part := data[first : last + 1][:most]):
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    sent = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
    return Reply(206, headers | {"Content-Range": sent}, part)


def _parts(request):
    url = urlsplit(request.path)
    return unquote(url.path), {name: each[0] for name, each in parse_qs(url.query).items()}


def _tag(data):
    return hashlib.sha256(data).hexdigest()


# Each of these stores has `files` in the folder data/ of a bucket, container or repository.


def s3(files, request):
    path, query = _parts(request)
    if (data := files.get(path.removeprefix("/box/data/"))) is not None:
        return range_of(data, request, f'"{_tag(data)}"')
    if "list-type" not in query:
        return Reply(404)
    listed = "".join(
        f'<Contents><Key>data/{name}</Key><Size>{len(data)}</Size><ETag>"{_tag(data)}"</ETag>'
        "</Contents>"
        for name, data in files.items()
        if f"data/{name}".startswith(query["prefix"])
    )
    return Reply(200, {}, f"<ListBucketResult>{listed}</ListBucketResult>")


def gcs(files, request):
    path, query = _parts(request)
    objects = {
        name: {"name": f"data/{name}", "size": str(len(data)), "etag": _tag(data)}
        for name, data in files.items()
    }
    if (name := path.partition("/o/data/")[2]) in files:
        return range_of(files[name], request) if "alt" in query else Reply(200, {}, objects[name])
    if not path.endswith("/o"):
        return Reply(404)
    items = [each for each in objects.values() if each["name"].startswith(query["prefix"])]
    return Reply(200, {}, {"kind": "storage#objects", "items": items})


def azure(files, request):
    """Its listings give ETags without quotes, and its headers with them."""
    path, query = _parts(request)
    if (data := files.get(path.removeprefix("/me/box/data/"))) is not None:
        return range_of(data, request, f'"{_tag(data)}"', more={"x-ms-blob-type": "BlockBlob"})
    if query.get("comp") != "list":
        return Reply(404, {"x-ms-error-code": "BlobNotFound"})
    listed = "".join(
        f"<Blob><Name>data/{name}</Name><Properties><Etag>{_tag(data)}</Etag><Last-Modified>{DATE}"
        f"</Last-Modified><Content-Length>{len(data)}</Content-Length>"
        "<BlobType>BlockBlob</BlobType></Properties></Blob>"
        for name, data in files.items()
        if f"data/{name}".startswith(query["prefix"])
    )
    page = f'<EnumerationResults ContainerName="box"><Blobs>{listed}</Blobs></EnumerationResults>'
    return Reply(200, {"Content-Type": "application/xml"}, page)


def hub(files, request):
    """Its files are in Git LFS, and are served from elsewhere under other ETags."""
    path, _ = _parts(request)
    folder, _, name = path.rpartition("/")
    if folder == "/cdn":
        return range_of(files[name], request, '"of the CDN"')
    if folder == "/datasets/me/box/resolve/main/data" and name in files:
        return Reply(302, {"Location": f"/cdn/{name}", "X-Linked-ETag": f'"{_tag(files[name])}"'})
    if path == "/api/datasets/me/box":
        return Reply(200, {}, {"id": "me/box"})
    if path == "/api/datasets/me/box/tree/main":
        return Reply(200, {}, [{"type": "directory", "path": "data", "oid": "0" * 40}])
    if path != "/api/datasets/me/box/tree/main/data":
        return Reply(404, {"X-Error-Code": "EntryNotFound"})
    listed = [
        {"type": "file", "path": f"data/{name}", "size": len(data), "oid": _git_id(data)}
        for name, data in files.items()
    ]
    return Reply(200, {}, listed)


def _git_id(data):
    lines = "version https://git-lfs.github.com/spec/v1", f"oid sha256:{_tag(data)}"
    pointer = "\n".join([*lines, f"size {len(data)}", ""]).encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(pointer), pointer)).hexdigest()


def certificate(folder):
    """A server's TLS context for 127.0.0.1, and the file that a client must trust."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    (path := folder / "loopback.pem").write_bytes(signed.public_bytes(pem) + private)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    return context, path
