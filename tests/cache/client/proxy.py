"""A loopback proxy in front of a real server, which does to requests what a bad network would."""

import http.client
import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    status: int | None = None
    size: int = 0


class Proxy:
    """`faults` holds (part of "METHOD /path", fault). Each is used once, on the first request that has that part."""

    def __init__(self, server):
        self.upstream = server
        self.faults = []
        self.seen = []
        self.is_down = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def requests(self, part):
        return [it for it in self.seen if part in f"{it.method} {it.path}"]

    def take_fault(self, request):
        found = next((it for it in self.faults if it[0] in f"{request.method} {request.path}"), None)
        if found:
            self.faults.remove(found)
        return found[1] if found else drop if self.is_down else relay


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.seen = Seen(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.proxy.seen.append(self.seen)
        self.server.proxy.take_fault(self.seen)(self)

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def forward(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.proxy.upstream.client.base_url.port)
        try:
            upstream.request(self.command, self.path, self.body, self.seen.headers)
            response = upstream.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            headers.pop("transfer-encoding", None)
            return response.status, headers, response.read()
        finally:
            upstream.close()

    def answer(self, status, headers, body):
        self.seen.status, self.seen.size = status, len(body)
        self.send_response_only(status)
        for name, value in (headers | {"connection": "close"}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def relay(handler):
    try:
        answer = handler.forward()
    except (OSError, http.client.HTTPException):
        answer = 502, {}, b"<h1>Bad Gateway</h1>"
    handler.answer(*answer)


def drop(handler):
    handler.connection.shutdown(socket.SHUT_RDWR)


def lose_answer(handler):
    handler.forward()
    drop(handler)


def respond(status, body=b"", **headers):
    return lambda handler: handler.answer(status, {name.replace("_", "-"): it for name, it in headers.items()}, body)


def refuse(status, code, **headers):
    return respond(status, json.dumps({"code": code, "detail": "No.", "retryable": status > 428}).encode(), **headers)


def alter(change, *, drop_headers=()):
    def fault(handler):
        status, headers, body = handler.forward()
        handler.answer(status, {name: it for name, it in headers.items() if name not in drop_headers}, change(body))

    return fault


def cut(size, **how):
    return alter(lambda body: body[:size], **how)


def flip(body):
    return body[:-1] + bytes([body[-1] ^ 1])


def ignore_range(handler):
    del handler.seen.headers["range"]
    relay(handler)
