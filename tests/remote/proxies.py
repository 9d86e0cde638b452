"""What stands between a store and a real server on loopback: a name that moves, and an S3 front end with faults."""

import base64
import collections
import contextlib
import hashlib
import http.client
import http.server
import socket
import socketserver
import threading

from tests.support.servers import HOST


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, handler, to):
        super().__init__((HOST, 0), handler)
        self.port, self.to = self.server_address[1], to
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _pipe(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.server.to)) as onward:
            threading.Thread(target=_pipe, args=(onward, self.request), daemon=True).start()
            _pipe(self.request, onward)


class Name(_Listener):
    """As a name in DNS or a Kubernetes Service: new connections go to the port `to`, and old ones stay."""

    def __init__(self, to):
        super().__init__(_Relay, to)

    def url(self, server, prefix):
        return server.url(prefix).replace(f":{self.to}?", f":{self.port}?")


class _Forward(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.requests[self.command] += 1
            fault = self.server.fault(self.command)
        md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
        if self.command == "POST" and self.headers["Content-MD5"] != md5:
            fault = 400
        if fault == "reset":
            self.close_connection = True
        elif isinstance(fault, int):
            code = {400: "MissingContentMD5", 403: "AccessDenied"}.get(fault, "SlowDown")
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.answer(fault, len(error), error)
        else:
            with contextlib.closing(http.client.HTTPConnection(HOST, self.server.to)) as onward:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                onward.request(self.command, self.path, body, headers)
                data = (response := onward.getresponse()).read()
            self.close_connection = fault == "cut"
            self.answer(response.status, len(data), data[:-1] if fault == "cut" else data)

    def answer(self, status, length, data):
        self.send_response(status)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = forward


class S3Front(_Listener):
    """Counts requests, and wants Content-MD5 on a deletion.

    `fault` is given each method. It returns None, a status, "reset" for no answer, or "cut" for part of a body.
    """

    def __init__(self, server):
        self.requests, self.lock, self.fault = collections.Counter(), threading.Lock(), lambda method: None
        self._server = server
        super().__init__(_Forward, int(server.endpoint.rpartition(":")[2]))

    def url(self, prefix):
        return self._server.url(prefix).replace(self._server.endpoint, f"http://{HOST}:{self.port}")
