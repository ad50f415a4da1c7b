"""An HTTP proxy that fails a share of S3 requests in the ways a real network does."""

import http.client
import random
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FAULTS = ("slow_down", "internal_error", "dropped_before", "dropped_after", "cut_short")
_ERRORS = {"slow_down": (503, "SlowDown"), "internal_error": (500, "InternalError")}
_HOP_BY_HOP = {"connection", "expect", "keep-alive", "transfer-encoding"}


class FlakyProxy(ThreadingHTTPServer):
    """`requests` counts all requests and `faults` the failed ones, by kind.

    `failure_rate` and `kinds` may be changed while it runs. The seed fixes the sequence of
    faults; which request meets which depends on the order in which they arrive.
    """

    request_queue_size = 1024  # s3fs opens many connections at once
    daemon_threads = False  # so that closing waits for the handlers

    def __init__(self, upstream, failure_rate, seed, kinds):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream = urlsplit(upstream).netloc
        self.failure_rate = failure_rate
        self.kinds = kinds
        self.requests = 0
        self.faults = Counter()
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._clients = set()

    def next_fault(self):
        with self._lock:
            self.requests += 1
            if self._random.random() >= self.failure_rate:
                return None
            fault = self._random.choice(self.kinds)
            self.faults[fault] += 1
            return fault

    def process_request(self, request, client_address):
        self._clients.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._clients.discard(request)
        super().close_request(request)

    def server_close(self):
        for client in self._clients.copy():  # idle keep-alive connections hold their handlers
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keep-alive; also answers `Expect: 100-continue`
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        # Clients are killed on purpose, at any point of a request.
        with suppress(OSError, http.client.HTTPException):
            super().handle()
        self.upstream.close()

    def relay(self):
        if "Transfer-Encoding" in self.headers:
            self.send_error(411)  # as S3 does
            return
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return

        fault = self.server.next_fault()
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            xml = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
            self.answer(status, [("Content-Type", "application/xml")], xml)
        elif fault is None:
            self.answer(*self.forward(body))
        else:
            self.close_connection = True
            if fault != "dropped_before":
                status, headers, content = self.forward(body)
                # With no body to cut, the whole answer is lost.
                if fault == "cut_short" and content:
                    self.answer(status, headers, content, keep=len(content) // 2)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def forward(self, body):
        # The client's Host header goes through unchanged: the signature covers it.
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in _end_to_end(self.headers.items()):
            self.upstream.putheader(name, value)
        self.upstream.endheaders(body or None)
        response = self.upstream.getresponse()
        return response.status, _end_to_end(response.getheaders()), response.read()

    def answer(self, status, headers, content, keep=None):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:keep])

    def log_message(self, *_):
        pass


def _end_to_end(headers):
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


@contextmanager
def flaky_proxy(endpoint, failure_rate, seed, kinds=FAULTS):
    """Relay to the plain-HTTP `endpoint` from a free loopback port, failing some requests."""
    with FlakyProxy(endpoint, failure_rate, seed, kinds) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.1,), daemon=True)
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
