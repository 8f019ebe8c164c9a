"""A web server on the loopback address that serves a folder, counts its bytes and can misbehave."""

import os
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    """`fault(request)` may give a status, "reset", "short", "stall", "no range" or "corrupt"."""

    request_queue_size = 256

    def __init__(self, folder, latency=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency = str(folder), latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.sent = []  # a path, an offset and a count of bytes for each reply
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def bytes_sent(self):
        return sum(count for _, _, count in self.sent)

    def handle_error(self, request, client_address):
        pass  # a client has hung up

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        time.sleep(self.server.latency)
        fault, path = self.server.fault(self), self.translate_path(self.path)
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault in ("reset", "stall"):
            time.sleep(1 if fault == "stall" else 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif not os.path.isfile(path):
            getattr(super(), f"do_{self.command}")()
        else:
            with open(path, "rb") as file:
                self._send(file, fault)

    def _send(self, file, fault):
        status = os.fstat(file.fileno())
        start, stop = 0, status.st_size
        asked = fault != "no range" and re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if asked:
            start, stop = int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            if start >= stop:
                return self.send_error(416)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        self.send_header("Content-Length", stop - start)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
        self.end_headers()
        count = (stop - start) // (2 if fault == "short" else 1)
        self.close_connection |= fault == "short"
        if self.command == "HEAD" or not count:
            return None
        if fault == "corrupt":
            file.seek(start)
            return self.wfile.write(file.read(count)[:-1] + b"\xff")
        self.server.sent.append((self.path, start, count))
        with suppress(OSError):
            self.connection.sendfile(file, start, count)
        return None

    def log_message(self, *arguments):
        pass
